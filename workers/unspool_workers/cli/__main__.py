from unspool_workers.cli import main

main(prog_name="unspool")
