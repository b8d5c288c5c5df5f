import pickle
import sys
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from urllib.parse import unquote

import numpy as np
import pytest

import blazarr
from blazarr.config import Settings
from blazarr.errors import StorageError
from blazarr.storage import ObjectStore, object_store, remote
from blazarr.storage.base import Conflict, Missing
from blazarr.storage.cloud_client import ObstoreClient
from blazarr.storage.cloud_options import store_arguments
from tests.guarantees.helpers import recorded
from tests.support.http import FileServer
from tests.support.processes import fork, output_of, python
from tests.support.s3 import BUCKET

obstore = pytest.importorskip("obstore")
SETTINGS = Settings()
QUICK = {"retry_config": {"max_retries": 2, "backoff": {"init_backoff": timedelta(milliseconds=1)}}}


def store_at(s3, **options):
    return ObjectStore.from_url(s3.url, s3.options | QUICK | options)


def add(store, text, meanwhile=lambda: None):
    with store.begin("k", SETTINGS) as writer:
        old = b""
        with suppress(Missing):
            old = writer.previous().read_all()
        meanwhile()
        writer.append([old, text])
        writer.commit()


@pytest.fixture(params=["new", "existing"])
def rivals(request, s3_proxy):
    """Two stores on one object that share no lock, as on two machines. The first goes through the proxy."""
    theirs = store_at(s3_proxy.direct)
    if request.param == "existing":
        theirs.put("k", [b""], SETTINGS)
    return store_at(s3_proxy.s3), theirs


def test_a_writer_in_between_is_a_certain_conflict(rivals, s3_proxy):
    ours, theirs = rivals
    with pytest.raises(Conflict) as caught:
        add(ours, b"a", lambda: add(theirs, b"b"))
    assert not caught.value.uncertain
    assert [request.method for request in s3_proxy.requests] == ["GET", "PUT"]
    assert theirs.get("k") == b"b"


@pytest.mark.parametrize("faults", [["lose answer"], ["reset"] * 4, [500] * 4, [409]], ids=str)
def test_an_unknown_outcome_is_applied_once(rivals, s3_proxy, faults):
    ours, theirs = rivals
    s3_proxy.fail(*faults, method="PUT")
    for _ in range(2):
        with suppress(Conflict):
            add(ours, b"a")
            break
    assert theirs.get("k") == b"a"


def test_a_lost_answer_is_found_in_the_history(rivals, s3_proxy):
    ours, theirs = rivals
    s3_proxy.fail(lambda: add(theirs, b"b") or "lose answer", method="PUT")
    add(ours, b"a")
    assert theirs.get("k") == b"ab"


def test_a_lost_request_is_missed_in_the_history(rivals, s3_proxy):
    ours, theirs = rivals
    s3_proxy.fail("reset", method="PUT")
    with pytest.raises(Conflict) as caught:
        add(ours, b"a", lambda: add(theirs, b"b"))
    assert not caught.value.uncertain


def test_a_plain_put_leaves_a_lost_answer_uncertain(rivals, s3_proxy):
    ours, theirs = rivals
    s3_proxy.fail(lambda: theirs.put("k", [b"b"], SETTINGS) or "lose answer", method="PUT")
    with pytest.raises(Conflict) as caught:
        add(ours, b"a")
    assert caught.value.uncertain


def azure_error(status, code):
    return status, {}, f"<Error><Code>{code}</Code></Error>".encode()


def test_azures_refusal_to_create_is_a_certain_conflict(s3_proxy):
    s3_proxy.fail(azure_error(409, "BlobAlreadyExists"), method="PUT")
    with pytest.raises(Conflict) as caught:
        add(store_at(s3_proxy.s3), b"a")
    assert not caught.value.uncertain


def test_a_write_whose_parts_azure_dropped_starts_again(s3_proxy, monkeypatch):
    monkeypatch.setattr(object_store, "_ONE_PUT_BYTES", 0)
    monkeypatch.setattr(object_store, "_HELD_BYTES", 0)
    s3, values = s3_proxy.s3, np.ones(9 << 20, "u1")
    layout = {"shape": values.shape, "chunks": values.shape, "dtype": "u1", "compressors": None}
    z = blazarr.create_array(s3.url, storage_options=s3.options, **layout)
    faults = [azure_error(400, "InvalidBlockList")]

    def drop_parts(request):
        return faults.pop() if faults and request.method == "POST" and "uploadId" in request.path else None

    s3_proxy.fault = drop_parts
    z[:] = values
    assert not faults
    np.testing.assert_array_equal(z[:], values)


def test_a_server_without_conditional_puts_is_named(s3_proxy):
    s3_proxy.fault = lambda request: 501 if "if-none-match" in request.headers else None
    with pytest.raises(StorageError, match="'conditional_put': 'disabled'"):
        add(store_at(s3_proxy.s3), b"a")
    add(store_at(s3_proxy.s3, conditional_put="disabled"), b"a")


def test_large_writes_go_in_parts_and_are_aborted(s3_proxy):
    store = store_at(s3_proxy.s3)
    with store.begin("k", SETTINGS) as writer:
        writer.append([bytes(17 << 20)])
    methods = [request.method for request in s3_proxy.requests]
    # A part that was under way may still arrive after the abort.
    assert [method for method in methods if method != "PUT"] == ["POST", "DELETE"]
    assert store.get("k") is None


def test_only_silence_times_out(s3):
    assert store_at(s3).store.client_options.items() >= {"timeout": "1d", "read_timeout": "60s"}.items()
    assert store_at(s3, timeout=5).store.client_options["timeout"] == "5000ms"


def test_a_large_upload_may_outlast_the_read_timeout(s3_proxy):
    store = store_at(s3_proxy.s3, read_timeout=0.05)
    s3_proxy.fault = lambda request: time.sleep(0.2)
    store.put("k", [bytes(1 << 20)], SETTINGS)
    assert len(s3_proxy.requests) == 1
    with pytest.raises(StorageError, match="cannot read"):
        store.get("k")


def test_403_and_a_missing_bucket_are_not_absence(s3_proxy):
    s3 = s3_proxy.s3
    s3_proxy.fail(403, 403, (403, {}, b"<Error><Code>SignatureDoesNotMatch</Code></Error>"))
    with pytest.raises(PermissionError, match="forbidden_as_missing"):
        store_at(s3).get("k")
    assert store_at(s3, forbidden_as_missing=True).get("k") is None
    with pytest.raises(PermissionError, match="SignatureDoesNotMatch") as refusal:
        store_at(s3, forbidden_as_missing=True).get("k")
    assert "forbidden_as_missing" not in str(refusal.value)
    with pytest.raises(StorageError, match="NoSuchBucket"):
        ObjectStore.from_url("s3://no-such-bucket", s3.options).get("k")


@pytest.mark.parametrize(
    "code", ["InvalidTokenId", "ExpiredToken", "AllAccessDisabled", "InvalidObjectState"]
)
def test_only_a_plain_refusal_may_stand_for_absence(s3_proxy, code):
    store = store_at(s3_proxy.s3, forbidden_as_missing=True)
    s3_proxy.fail(
        *[(403, {}, f"<Error><Code>{each}</Code></Error>".encode()) for each in ("AccessDenied", code)]
    )
    assert store.get("k") is None
    with pytest.raises(PermissionError, match=code):
        store.get("k")


def test_given_keys_are_not_sent_with_another_keys_token(s3_proxy, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "other")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of-the-other")
    assert store_at(s3_proxy.s3).get("k") is None
    assert "of-the-other" not in str(s3_proxy.requests)


def test_an_endpoint_is_found_wherever_the_aws_tools_take_it(tmp_path, monkeypatch):
    url = "http://127.0.0.1:9"
    (tmp_path / "config").write_text(
        f"[profile lab]\nservices = m\n[services m]\ns3 =\n  endpoint_url = {url}\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    for options in (
        {"profile": "lab"},
        {"anon": True, "endpoint_url": url, "client_kwargs": {"endpoint_url": None}},
    ):
        assert store_arguments("s3://bucket", options)[1]["config"]["endpoint"] == url


@pytest.mark.parametrize(
    "mistake", [{"endpoint_url": "127.0.0.1:9"}, {"endpoint_url": "http://127.0.0.1:9 "}, {"key": "dummy\n"}]
)
def test_what_obstore_would_panic_at_is_refused(mistake):
    with pytest.raises(ValueError, match="http://|line break"):
        ObjectStore.from_url(
            "s3://b", {"key": "a", "secret": "b", "endpoint_url": "http://127.0.0.1:9"} | mistake
        )


def test_the_mark_of_a_folder_does_not_stand_in_the_way_of_an_array(s3):
    s3.boto().put_object(Bucket=BUCKET, Key=f"{s3.prefix}/c/", Body=b"")
    blazarr.create_array(s3.url, data=np.ones((2, 2)), overwrite=True, storage_options=s3.options)
    assert blazarr.open(s3.url, storage_options=s3.options)[1, 1] == 1


def test_a_forked_child_encrypts_as_the_environment_says(s3_proxy, monkeypatch):
    monkeypatch.setenv("AWS_SERVER_SIDE_ENCRYPTION", "AES256")
    s3_proxy.fault = lambda request: (200, {"etag": '"x"'}, b"")
    store = store_at(s3_proxy.s3)
    store.put("k", [b"1"], SETTINGS)
    fork(lambda: store.put("k", [b"2"], SETTINGS))()
    assert [each.headers["x-amz-server-side-encryption"] for each in s3_proxy.requests] == ["AES256"] * 2


@pytest.mark.parametrize(
    "answer",
    [
        (301, {"x-amz-bucket-region": "eu-west-2"}, b""),
        (400, {}, b"<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-west-2</Region></Error>"),
    ],
)
def test_the_right_region_is_found(s3_proxy, answer):
    def elsewhere(request):
        return (404, {}, b"") if "/eu-west-2/" in request.headers.get("authorization", "") else answer

    s3_proxy.fault = elsewhere
    assert store_at(s3_proxy.s3).get("k") is None


def test_an_unknown_region_is_named(s3_proxy):
    s3_proxy.fault = lambda request: 301
    with pytest.raises(StorageError, match="another region"):
        store_at(s3_proxy.s3).get("k")


def test_a_prefix_that_looks_like_a_query_is_part_of_the_name(s3_proxy):
    s3 = s3_proxy.s3
    assert (
        blazarr.create_group(f"{s3.url}/run?id=1", storage_options=s3.options).store.url().endswith("?id=1")
    )


def test_spellings(s3_proxy):
    s3 = s3_proxy.s3
    keys = {"aws_access_key_id": s3.options["key"], "aws_secret_access_key": s3.options["secret"]}
    blazarr.create_array(s3.url, data=np.arange(3), storage_options=s3.options)
    for options in (
        {"client_kwargs": keys | {"endpoint_url": s3.endpoint, "region_name": "us-east-1"}, "anon": False},
        {"config": s3.obstore().config, "client_options": {"allow_http": True}},
    ):
        assert blazarr.open(s3.url, storage_options=options)[:].tolist() == [0, 1, 2]
    for store in (s3.obstore(), ObjectStore(store=s3.obstore())):
        assert blazarr.open(store)[:].tolist() == [0, 1, 2]
    s3_proxy.fail(404)
    ObjectStore.from_url(s3.url, {"anon": True, "endpoint_url": s3.endpoint}).get("k")
    assert "authorization" not in s3_proxy.requests[-1].headers
    with pytest.raises(ValueError, match="'secert'"):
        store_at(s3, secert="x")


@pytest.mark.parametrize(
    ("url", "options"),
    [("gs://bucket/a", {"token": "anon"}), ("az://bucket/a", {"account_name": "me", "account_key": "a2V5"})],
)
def test_google_and_azure_read_from_a_plain_server(tmp_path, url, options):
    values = np.arange(64, dtype="u1")
    blazarr.create_array(tmp_path / "bucket/a", data=values, chunks=(2,), shards=(64,))
    with FileServer(tmp_path, last_modified=True, ranges=True if "gs" in url else "no suffix") as server:
        z = blazarr.open_array(url, mode="r", storage_options=options | {"endpoint_url": server.url})
        assert z[5] == 5
        assert np.array_equal(z[:], values)


@pytest.fixture
def plain_bucket(tmp_path):
    """Serves the array `bucket/a`."""
    blazarr.create_array(tmp_path / "bucket/a", data=np.arange(1, 5), chunks=(2,), compressors=None)
    with FileServer(tmp_path, last_modified=True) as server:
        yield server


@pytest.mark.parametrize("status", [403, 404])
def test_a_refusal_of_credentials_is_not_an_absent_object(plain_bucket, status):
    url = plain_bucket.url
    keys = dict.fromkeys(("account_name", "tenant_id", "client_id", "client_secret"), "dummy")
    options = keys | {"authority_host": url, "endpoint_url": url, "forbidden_as_missing": True}
    plain_bucket.fault = lambda request: status if request.path.endswith("/token") else None
    store = ObjectStore.from_url("az://bucket/a", options)
    for call in (
        lambda: store.get("c/0"),
        lambda: store.open("c/0").read(0, 1),
        lambda: store.delete("c/0", SETTINGS),
        lambda: add(store, b"a"),
    ):
        with pytest.raises(StorageError, match=f"/token answered {status}"):
            call()


@pytest.mark.parametrize(
    ("kind", "start"),
    [
        ("GenericError", "Generic S3 error"),
        ("GenericError", "Generic GCS error: Error performing token request"),
        ("UnauthenticatedError", "External AWS credential provider: RuntimeError"),
    ],
)
def test_nor_is_any_other_source_of_credentials_that_answers_404(kind, start):
    text = f"{start}: Error performing GET http://127.0.0.1/token - Server returned non-2xx status code: 404"
    client = ObstoreClient(obstore.store.MemoryStore(), ours=False)
    assert not client.explain(getattr(obstore.exceptions, kind)(text)).is_absence
    assert client.explain(FileNotFoundError(text)).is_absence


def test_botocores_refusal_of_a_role_is_not_an_absent_object():
    error = pytest.importorskip("botocore.exceptions").ClientError
    from blazarr.storage.boto_client import BotoClient

    client = BotoClient(
        {
            "config": {
                "bucket": "b",
                "access_key_id": "a",
                "secret_access_key": "b",
                "endpoint": "http://127.0.0.1:1",
            }
        }
    )
    answer = {"Error": {"Code": "AccessDenied"}, "ResponseMetadata": {"HTTPStatusCode": 403}}
    assert client.explain(error(answer, "GetObject")).may_hide_absence
    assert not client.explain(error(answer, "AssumeRole")).may_hide_absence


@pytest.mark.parametrize("exiting", [False, True])
def test_google_deletes_go_on_past_an_absent_key(plain_bucket, tmp_path, monkeypatch, exiting):
    monkeypatch.setattr("concurrent.futures.thread._shutdown", exiting)

    def delete(request):
        if request.method == "DELETE":
            with suppress(FileNotFoundError):
                (tmp_path / unquote(request.path).lstrip("/")).unlink()
                return 204
        return None

    for number in range(2, 100):
        (tmp_path / f"bucket/a/c/{number}").touch()
    plain_bucket.fault = delete
    store = ObjectStore.from_url("gs://bucket/a", {"token": "dummy", "endpoint_url": plain_bucket.url})
    store._clear([f"c/{number}" for number in range(-1, 100)], SETTINGS)
    assert not list((tmp_path / "bucket/a/c").iterdir())


def test_an_object_that_is_replaced_while_its_answer_breaks_off_is_read_again(plain_bucket, tmp_path):
    options = {"token": "dummy", "endpoint_url": plain_bucket.url} | QUICK
    z = blazarr.open_array("gs://bucket/a", mode="r", storage_options=options)
    plain_bucket.fail(lambda: blazarr.open_array(tmp_path / "bucket/a").__setitem__(..., 7) or "short")
    assert z[:2].tolist() == [7, 7]


def test_a_given_endpoint_beats_the_environment(s3_proxy, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", s3_proxy.direct.endpoint)
    store_at(s3_proxy.s3).get("k")
    assert len(s3_proxy.requests) == 1
    # A large put goes through a second client.
    store_at(s3_proxy.s3).put("k", [bytes(1 << 20)], blazarr.config.current())
    assert len(s3_proxy.requests) == 2


def test_the_s3_endpoint_variable_survives_a_pickle_and_a_fork(s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", s3.endpoint)
    z = blazarr.create_array(s3.url, data=np.arange(3), storage_options=s3.options)
    assert pickle.loads(pickle.dumps(z))[2] == 2
    fork(lambda: z.__setitem__(0, 9))()
    assert z[0] == 9


def test_botocore_settings_that_s3fs_users_pass(s3_proxy):
    settings = {
        "signature_version": "s3v4",
        "s3": {"addressing_style": "path"},
        "retries": {"max_attempts": 1},
    }
    store = ObjectStore.from_url(s3_proxy.s3.url, s3_proxy.s3.options | {"config_kwargs": settings})
    s3_proxy.fault = lambda request: 503
    with pytest.raises(StorageError, match="503"):
        store.get("k")
    assert len(s3_proxy.requests) == 2
    s3_proxy.fail(404)
    store_at(s3_proxy.s3, config_kwargs={"signature_version": pytest.importorskip("botocore").UNSIGNED}).get(
        "k"
    )
    assert "authorization" not in s3_proxy.requests[-1].headers
    with pytest.raises(ValueError, match="'signature_version'"):
        store_at(s3_proxy.s3, config_kwargs={"signature_version": "s3"})


def test_an_azure_connection_string():
    text = "DefaultEndpointsProtocol=https;AccountName=me;AccountKey=a2V5=="
    config = store_arguments("abfs://box/a", {"connection_string": text})[1]["config"]
    assert config == {"container_name": "box", "account_name": "me", "account_key": "a2V5=="}


@pytest.mark.parametrize(
    ("url", "text", "expected"),
    [
        ("abfss://box@me.dfs.core.windows.net/a", None, {}),
        (
            "abfss://box@me.dfs.core.usgovcloudapi.net/a",
            None,
            {"endpoint": "https://me.blob.core.usgovcloudapi.net"},
        ),
        (
            "az://box",
            "accountname=me; EndpointSuffix=core.chinacloudapi.cn",
            {"endpoint": "https://me.blob.core.chinacloudapi.cn"},
        ),
        ("az://box", "AccountName=me;UseDevelopmentStorage=true", {"use_emulator": "true"}),
        (
            "az://box",
            "BlobEndpoint=https://me.blob.core.windows.net/;SharedAccessSignature=sig=x",
            {"endpoint": "https://me.blob.core.windows.net", "sas_key": "sig=x"},
        ),
    ],
)
def test_what_names_an_azure_server_is_kept(url, text, expected):
    config = store_arguments(url, {"connection_string": text})[1]["config"]  # This sends nothing.
    assert config == {"container_name": "box", "account_name": "me"} | expected


def test_the_variables_of_adlfs_and_gcsfs_give_way_to_options(monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", "AccountName=theirs")
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", "127.0.0.1:1")
    for url, options, name, value in [
        ("az://box", {}, "account_name", "theirs"),
        ("az://box", {"account_name": "me"}, "account_name", "me"),
        ("az://box", {"azure_storage_account_name": "me"}, "account_name", "me"),
        ("az://box", {"sas_token": "sig=x"}, "account_name", None),
        ("abfs://box@Me.dfs.core.windows.net", {"account_name": "me"}, "account_name", "me"),
        (
            "abfs://box@me.dfs.core.windows.net",
            {"account_name": "dev", "endpoint_url": "http://127.0.0.1:2/dev/"},
            "endpoint",
            "http://127.0.0.1:2/dev",
        ),
        ("gs://box", {"google_base_url": "http://127.0.0.1:2"}, "base_url", "http://127.0.0.1:2"),
        ("gs://box", {}, "base_url", "http://127.0.0.1:1"),
        ("gs://box", {"endpoint_url": "http://127.0.0.1:2/"}, "base_url", "http://127.0.0.1:2"),
    ]:
        assert store_arguments(url, options)[1]["config"].get(name) == value


def test_a_google_key_is_never_sent_as_a_token(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "key.json").write_text(key := '{"private_key": "hush"}')
    for token, expected in [
        ("anon", {"skip_signature": True}),
        (key, {"service_account_key": key}),
        ("~/key.json", {"application_credentials": str(tmp_path / "key.json")}),
        ("key.json", {"application_credentials": str(tmp_path / "key.json")}),
    ]:
        options = {"token": token, "requester_pays": False, "cache_timeout": 0, "access": "read_write"}
        assert store_arguments("gs://box", options)[1]["config"] == {"bucket": "box"} | expected


@pytest.mark.parametrize(
    ("url", "options", "words"),
    [
        ("az://box/a?sv=1&sig=hush", {}, "sas_token"),
        ("s3://box?X-Amz-Signature=hush", {}, "no signature"),
        ("abfs://box@me.dfs.core.windows.net", {"account_name": "other"}, "'me'.*'other'"),
        ("gs://box", {"token": "hush\n"}, "line break"),
        ("gs://box", {"token": "absent.json"}, "not a file"),
        ("gs://box", {"token": "/absent/key"}, "not a file"),
        ("gs://box", {"token": {"type": "authorized_user", "client_secret": "hush"}}, "file's path"),
    ],
)
def test_credentials_in_the_wrong_form_are_refused_unseen(url, options, words):
    with pytest.raises((ValueError, FileNotFoundError), match=words) as caught:
        store_arguments(url, options)
    assert "hush" not in str(caught.value)


def test_the_folders_of_a_bucket_share_their_connections(tmp_path):
    for number in range(20):
        blazarr.create_array(tmp_path / f"data/é {number}", data=np.arange(4) + number)
    with FileServer(tmp_path) as server, recorded(server, "process_request") as connections:
        options = {"endpoint_url": server.url, "key": "testing", "secret": "testing"}
        for number in range(20):
            z = blazarr.open_array(f"s3://data/é {number}", mode="r", zarr_format=3, storage_options=options)
            assert (z[0], z.store.store.prefix) == (number, f"é {number}")
    assert 0 < len(connections) < 10


@pytest.mark.parametrize("source", ["keys", "process"])
def test_profiles(s3, tmp_path, monkeypatch, source):
    key, secret = s3.options["key"], s3.options["secret"]
    (tmp_path / "keys.json").write_text(f'{{"Version":1,"AccessKeyId":"{key}","SecretAccessKey":"{secret}"}}')
    lines = {
        "keys": f"aws_access_key_id = {key}\naws_secret_access_key = {secret}",
        "process": f"credential_process = cat {tmp_path / 'keys.json'}",
    }
    (tmp_path / "config").write_text(f"[profile lab]\nendpoint_url = {s3.endpoint}\n{lines[source]}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    for name in s3.environment.keys() - {"AWS_EC2_METADATA_DISABLED"}:
        monkeypatch.delenv(name, raising=False)
    store = ObjectStore.from_url(s3.url, {"profile": "lab"})
    # Before any request, so that none can go elsewhere.
    assert store.store.config["endpoint"] == s3.endpoint and store.store.credential_provider
    store.put("k", [b"1"], SETTINGS)
    assert secret.encode() not in pickle.dumps(store)
    other = ObjectStore.from_url(f"{s3.url}/other", {"profile": "lab"})
    assert other._bucket is store._bucket
    assert len({id(pickle.loads(pickle.dumps(each))._bucket) for each in (store, other)}) == 1
    (tmp_path / "config").write_text((tmp_path / "config").read_text() + "aws_session_token = renewed\n")
    assert ObjectStore.from_url(s3.url, {"profile": "lab"})._bucket is not store._bucket
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert store_arguments(s3.url, {})[1]["credential_provider"].name == "lab"
    with pytest.raises(ValueError, match="no AWS profile 'other'"):
        ObjectStore.from_url(s3.url, {"profile": "other"})


@pytest.mark.parametrize("status", [400, 403, 500])
def test_secrets_are_never_shown(s3_proxy, status):
    options = (
        s3_proxy.s3.options | QUICK | {"key": "hush-key", "secret": "hush-secret", "token": "hush-token"}
    )
    body = b"<Error><Message>no hush-key</Message><Token-0>hush-token</Token-0></Error>"
    s3_proxy.fault = lambda request: (status, {}, body)
    store = ObjectStore.from_url(s3_proxy.s3.url, options)
    calls = [
        store.get,
        store.walk,
        lambda key: store.put(key, [b"1"], SETTINGS),
        lambda key: add(store, b"1"),
    ]
    calls += [lambda key: store.delete(key, SETTINGS), lambda key: blazarr.open(store, mode="r")]
    calls += [lambda key: ObjectStore.from_url(s3_proxy.s3.url, options | {"anon": options["secret"]})]
    for call in calls:
        with pytest.raises((OSError, ValueError)) as caught:
            call("k")
        error, shown = caught.value, repr(store) + "".join(traceback.format_exception(caught.value))
        while error := error.__context__:
            shown += repr(error)
        assert "hush" not in shown


def test_a_forked_child_carries_on_through_botocore(s3):
    z = blazarr.create_array(s3.url, data=np.arange(8), chunks=(2,), shards=(4,), storage_options=s3.options)

    def child():
        assert z[5] == 5
        blazarr.open(s3.url, storage_options=s3.options)[1] = 10

    fork(child)()
    assert z[:3].tolist() == [0, 10, 2]


@pytest.mark.parametrize("forked", [False, True])
def test_both_clients_ask_again_when_an_answer_breaks_off(s3_proxy, forked):
    store, data = store_at(s3_proxy.s3), np.random.default_rng(0).bytes(9000)
    store.put("a/k", [data], SETTINGS)
    s3_proxy.requests.clear()
    s3_proxy.fail(*["short", None] * 5)

    def check():
        assert list(store.walk("")) == [("a/k", 9000)]
        assert list(store.children("")) == ["a"]
        assert store.get("a/k") == data
        assert store.open("a/k").read(5, 8000) == data[5:8000]
        out = memoryview(bytearray(7000))
        assert (store.open("a/k").read_into(5, out), out) == (7000, data[5:7005])

    fork(check)() if forked else check()
    assert len(s3_proxy.requests) == 10


def test_a_listing_that_always_breaks_off_is_an_error(s3_proxy, monkeypatch):
    monkeypatch.setattr(remote, "FIRST_PAUSE", 0)
    s3_proxy.fault = lambda request: "short"
    with pytest.raises(StorageError, match="cannot list"):
        list(store_at(s3_proxy.s3).walk(""))
    assert len(s3_proxy.requests) == remote.ATTEMPTS


def test_both_clients_cut_an_object_just_past_its_limit(s3):
    store, data = store_at(s3), np.random.default_rng(0).bytes(600_000)
    store.put("k", [data], SETTINGS)
    store.put("empty", [b""], SETTINGS)

    def check():
        for limit in (0, 10, 300_000, len(data) - 1, len(data)):
            assert store.get("k", limit) == data[: limit + 1]
        assert store.get("k") == data
        assert store.get("empty", 0) == b""
        assert store.get("absent", 10) is None

    check()
    fork(check)()


def test_a_forked_child_without_another_client_raises_at_once(s3):
    stores = [store_at(s3), ObjectStore(obstore.store.MemoryStore())]
    stores[0].get("k")

    def child():
        sys.modules["blazarr.storage.boto_client"] = None
        for store in stores:
            with pytest.raises(StorageError, match="'spawn' or 'forkserver'"):
                store.get("k")

    fork(child)()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows the names of threads")
def test_a_parent_that_used_obstore_by_itself_is_noticed(tmp_path):
    code = """
        import os, signal, sys, blazarr, obstore.store
        theirs = obstore.store.LocalStore(sys.argv[1])
        for _ in range(2):
            if os.fork() == 0:
                signal.alarm(20)
                try:
                    print(blazarr.storage.ObjectStore(theirs).get("absent"), flush=True)
                except OSError as error:
                    print("spawn" in str(error), flush=True)
                os._exit(0)
            os.wait()
            theirs.put("k", b"1")
    """
    assert output_of(python(code, tmp_path)).split() == ["None", "True"]
