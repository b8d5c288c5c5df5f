from blazarr.cli import main

main(prog_name="blazarr")
