import pytest

PIPELINE = {"codec_pipeline.path": "blazarr.integrations.zarr.Pipeline"}


@pytest.fixture
def pipeline(monkeypatch):
    """Selects blazarr's pipeline. It is the list of the calls that were left to zarr-python's own."""
    zarr = pytest.importorskip("zarr")
    from zarr.core.codec_pipeline import BatchedCodecPipeline

    declined = []

    def watch(name):
        stock = getattr(BatchedCodecPipeline, name)

        async def call(self, batch, *arguments, **keywords):
            if batch and getattr(self, "_metadata", None) is not None:
                declined.append(name)
            return await stock(self, batch, *arguments, **keywords)

        monkeypatch.setattr(BatchedCodecPipeline, name, call)

    watch("read")
    watch("write")
    with zarr.config.set(PIPELINE):
        yield declined
