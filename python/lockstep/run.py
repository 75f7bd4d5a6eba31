"""`python -m lockstep.run` is `lockstep-run`."""

from lockstep_programs import run

if __name__ == "__main__":
    run()
