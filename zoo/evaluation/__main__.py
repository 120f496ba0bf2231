"""`lm-eval`'s own command, with `--model zoo` registered."""

from zoo.errors import ZooError, extra

if __name__ == "__main__":
    try:
        extra("zoo.evaluation.harness", "eval")
        extra("lm_eval.__main__", "eval").cli_evaluate()
    except ZooError as error:
        raise SystemExit(f"error: {error}") from None
