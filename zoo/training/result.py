"""What training gives, and its files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zoo.atomic import replacing
from zoo.convert import adapters
from zoo.convert.states import write_tuned_state
from zoo.errors import extra
from zoo.model import Model
from zoo.training.data import Dropped

RESULTS = {"lora": adapters.FILE, "full": "model", "state": "state.pth"}


@dataclass(frozen=True, eq=False)
class Training:
    model: Model
    """With its adapter, its new weights, or the tuned state as its initial one."""
    history: Sequence[dict[str, Any]]
    """The lines of the log."""
    dropped: Sequence[Dropped]
    path: Path | None
    """Of the adapter, the model or the state, if there is a folder."""

    def curve(self, name: str = "loss") -> tuple[list[int], list[float]]:
        """The steps at which the log has `name`, and its values there."""
        entries = [entry for entry in self.history if name in entry]
        return [entry["step"] for entry in entries], [entry[name] for entry in entries]

    @property
    def held_out_loss(self) -> float | None:
        """At the end."""
        return next(reversed(self.curve("held_out_loss")[1]), None)

    def draw(self) -> Any:
        """The losses, as a matplotlib figure."""
        figure = extra("matplotlib.figure", "train").Figure(figsize=(7, 4), layout="constrained")
        axes = figure.add_subplot(xlabel="step", ylabel="loss (nats)")
        axes.plot(*self.curve(), label="training", linewidth=1, alpha=0.6)
        if self.held_out_loss is not None:
            axes.plot(*self.curve("held_out_loss"), "o-", label="held out")
        axes.legend()
        return figure

    def __repr__(self) -> str:
        last, held_out = self.history[-1], self.curve("held_out_loss")[1]
        loss = f", last loss {last['loss']:.4g}" if "loss" in last else ""
        change = f", held-out loss {held_out[0]:.4g} to {held_out[-1]:.4g}" if held_out else ""
        return f"Training({last['step']} steps{loss}{change})"


def write(training: Training, method: str) -> None:
    """A result that is there already is this run's, and whole."""
    path, model = training.path, training.model
    assert path
    if path.exists():
        pass
    elif method == "state":
        write_tuned_state(model.params.tuned_state, path)
    else:
        (model.save if method == "full" else model.save_adapter)(path)
    with replacing(path.with_name("loss.png")) as scratch:
        training.draw().savefig(scratch, format="png")
