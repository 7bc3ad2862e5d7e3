"""What goes on around a script's steps: resuming, the log, checkpoints and early stopping."""

import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.optim import Optimizer

from ilora_core.cli import InputError, say
from ilora_core.data.tasks import task_name
from ilora_core.run.folder import Run, track
from ilora_core.run.migration import FORMAT
from ilora_core.run.processes import progress, rank
from ilora_core.run.storage import Checkpoint, fill_state, write_checkpoint

Terms = dict[str, float | Tensor]
_DIVERGED = "the last good checkpoint stays; start a run with a lower --lr in another --out"


def resume_task(
    run: Run,
    t: int,
    name: str,
    steps: int,
    state: dict[str, Tensor],
    optimizer: Optimizer,
    validation_loss: Callable[[], float] | None = None,
) -> Iterator[int]:
    """The steps that are left of task number `t`, each of which ends with `end_step`.

    It first restores state and optimiser from the checkpoint, and writes new ones between steps.
    With a `validation_loss`, it follows --eval-every and --patience.
    """
    for key, value in state.items():
        if not isinstance(value, Tensor):
            raise InputError(
                f"state[{key!r}] is no tensor, so it cannot be saved; use torch.tensor"
            )
    eval_every, patience = run.config.get("eval_every"), run.config.get("patience")
    first = run.checkpoint.get("step", 0)
    run._task, run._theta = name, state.get("theta")
    run._validation_losses = run.checkpoint.get("validation_losses", [])
    run._best = run.checkpoint.get("best", {})
    if run.checkpoint:
        restore_weights(run, state)
        optimizer.load_state_dict(run.checkpoint["optimizer"])
    run.checkpoint = {}  # the last reference, so its copy of the weights is freed
    is_learned = t < run.config.get("inherited_tasks", 0) or is_already_learned(run)
    if first >= steps or is_learned or _has_stalled(run._validation_losses, patience):
        return
    run._bar = progress(f"train {name}", steps, range(first, steps), initial=first, unit="step")
    for step in run._bar:
        done, run._step, run._step_started = step + 1, step, time.perf_counter()
        is_due = eval_every and (done % eval_every == 0 or done == steps)
        run._validation_due = validation_loss if is_due else None
        with _zeroing_in_place(optimizer):
            yield step
        stops = done < steps and _has_stalled(run._validation_losses, patience)
        losses = run._validation_losses
        if is_due and patience and losses[-1] == min(losses):
            run._best = {key: tensor.to("cpu", copy=True) for key, tensor in state.items()}
        if stops or done == steps:  # the task ends with the state of its lowest validation loss
            fill_state(state, {"state": run._best})
            run._best = {}
        if stops or done == steps or done % run.config["checkpoint_every"] == 0:
            _save_checkpoint(run, t, done, state, optimizer)
        if stops:
            best = f"the validation loss stays above {min(run._validation_losses):.4g}"
            say(f"\n{name}: stopped after {done} of {steps} steps, as {best}")
            return


@contextmanager
def _zeroing_in_place(optimizer: Optimizer) -> Iterator[None]:
    """Let a step call `optimizer.zero_grad()`, which by itself would take θ's gradient away."""
    zero_grad = optimizer.zero_grad
    with mock.patch.object(optimizer, "zero_grad", lambda set_to_none=True: zero_grad(False)):
        yield


def _has_stalled(losses: Sequence[float], patience: int | None) -> bool:
    if not patience or len(losses) <= patience:
        return False
    return min(losses[-patience:]) >= min(losses[:-patience])


def end_step(run: Run, **terms: float | Tensor) -> None:
    """Add a line to log.jsonl, with each term as the first process has it."""
    values, place = _as_numbers(terms), f"at step {run._step} of {run._task}"
    seconds = round(time.perf_counter() - run._step_started, 4)
    if run._validation_due:
        values["validation_loss"] = run._validation_due()
        run._validation_losses.append(values["validation_loss"])
    for name, value in values.items():
        if not math.isfinite(value):
            raise InputError(f"{name} is not finite {place}; {_DIVERGED}")
    if "grad_norm" in values and run._theta is not None and run._theta.grad is None:
        raise InputError(f"theta has lost its gradient {place}; clear it with grad.zero_() alone")
    # A norm layer turns an overflow into zeros, which give a finite loss and no gradient.
    if values.get("grad_norm") == 0 and run._theta is not None and run._theta.norm(math.inf) > 1e6:
        raise InputError(f"the activations are not finite {place}; {_DIVERGED}")
    if run._bar is not None and "loss" in values:
        run._bar.set_postfix_str(f"loss {values['loss']:.3f}", refresh=False)
    if rank() == 0:
        line = {"task": run._task, "step": run._step, **values, "seconds": seconds}
        with (run.folder / "log.jsonl").open("a", encoding="utf-8") as log:
            log.write(json.dumps(line, ensure_ascii=False) + "\n")
        run._lines += 1
        track(run, "train", values)


def _as_numbers(terms: Terms) -> dict[str, Any]:
    """The tensors among the terms are read together, so the host waits for the device once."""
    tensors = {name: term for name, term in terms.items() if isinstance(term, Tensor)}
    if not tensors:
        return dict(terms)
    device = next(iter(tensors.values())).device
    scalars = [term.detach().reshape(()).to(device, torch.float32) for term in tensors.values()]
    return terms | dict(zip(tensors, torch.stack(scalars).tolist(), strict=True))


def is_already_learned(run: Run) -> bool:
    return run._task in map(task_name, run.config.get("already_learned") or [])


def restore_weights(run: Run, state: dict[str, Tensor]) -> None:
    """On a resume, fill in the state. `resume_task` does so too, which is soon enough for most."""
    fill_state(state, run.checkpoint)


def _save_checkpoint(
    run: Run, task: int, step: int, state: dict[str, Tensor], optimizer: Optimizer
) -> None:
    """Store all that it takes to go on from `step` of task number `task`, both counted from 0."""
    if not all(map(_is_finite, state.values())):
        raise InputError(f"the weights are no longer finite; {_DIVERGED}")
    checkpoint = Checkpoint(
        format=FORMAT,
        task=task,
        step=step,
        state=state,
        on_host=[key for key, tensor in state.items() if tensor.is_cpu],
        optimizer=optimizer.state_dict(),
        validation_losses=run._validation_losses,
        best=run._best,
    )
    write_checkpoint(run.folder, checkpoint)


def _is_finite(tensor: Tensor) -> bool:
    """By its extremes, since `isfinite` makes copies as large as the tensor."""
    return tensor.numel() == 0 or bool(torch.stack(tensor.aminmax()).isfinite().all())
