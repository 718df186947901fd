from jaxnet.cli import run_process

run_process()
