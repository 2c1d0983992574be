"""The `pyrep` command. Each command imports what it needs when it runs, so that --help is quick."""

import argparse
import inspect
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro
from tyro.conf import Positional

from pyrep.agents import DECIDING, METHODS, package_of
from pyrep.errors import DivergedError, InputError
from pyrep.run.typed_files import read_toml, settings_in


def _show(results: dict[str, Any]) -> None:
    print(f"\n{package_of(results['method']).summarise(results['metrics'])}")


def _show_run(results: dict[str, Any]) -> None:
    _show(results)
    print(f"\nThe run is in {results['run']}", *sorted(Path(results["run"]).glob("*.png")), sep="\n  ")


def train(arguments: list[str]) -> None:
    """Trains a method, and evaluates it."""
    parser = argparse.ArgumentParser("pyrep train", description="For a method's settings: pyrep train METHOD --help")
    parser.add_argument("method", choices=METHODS)
    method = parser.parse_args(arguments[:1]).method
    agent = package_of(method)
    early = argparse.ArgumentParser(
        f"pyrep train {method}", add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS
    )
    for name in DECIDING & agent.Config.__dataclass_fields__.keys():
        early.add_argument(f"--{name}", type=int if name == "objects" else str)
    early.add_argument("--config", type=Path)
    parsed, rest = early.parse_known_args(arguments[1:])
    given = vars(parsed)
    file = given.pop("config", None)
    defaults = agent.configure(**(settings_in(read_toml(file), agent.Config, file) if file else {}) | given)
    about = f"{inspect.getdoc(agent.Config)}\n\n--config FILE.toml reads any of these settings. Flags override it."
    config = tyro.cli(agent.Config, default=defaults, args=rest, prog=early.prog, description=about)
    _show_run(agent.train(config))


def resume(run: Positional[Path], device: str | None = None) -> None:
    """Finishes a run from its last good checkpoint.

    Args:
        run: The run's folder.
        device: cpu, cuda, cuda:N, or auto. Default: what the run was given.
    """
    from pyrep.run.folder import RunFolder

    _show_run(package_of(RunFolder(run).method).resume(run, device=device))


def evaluate(
    run: Positional[Path],
    data: Path | None = None,
    episodes: int | None = None,
    device: str = "auto",
    video: Path | None = None,
    json: bool = False,
) -> None:
    """Scores a run, or its last checkpoint if it has not finished.

    Args:
        run: The run's folder.
        data: For C-SWM, a file of episodes to use in place of the run's own.
        episodes: How many episodes to use.
        device: cpu, cuda, cuda:N, or auto.
        video: For MPR and CARE, a new .mp4 file to record one episode of each task in.
        json: Print the results as JSON.
    """
    from pyrep.run.folder import RunFolder, as_json

    method = RunFolder(run).method
    score, extras = package_of(method).evaluate, {"data": data, "video": video}
    given = {flag: value for flag, value in extras.items() if value is not None}
    for flag in given.keys() - inspect.signature(score).parameters:
        raise InputError(f"--{flag} does not apply to a run of {method}")
    results = score(run, episodes=episodes, device=device, **given)
    print(as_json(results), end="") if json else _show(results)


def collect(
    env: str,
    out: Path | None = None,
    episodes: int = 1000,
    steps: int | None = None,
    seed: int = 1,
    size: int | None = None,
    objects: int | None = None,
    image_size: int | None = None,
) -> None:
    """Saves episodes of random play.

    Args:
        env: shapes, cubes, balls, pong, space_invaders, or the id of a Gymnasium environment.
        out: A new HDF5 file. Default: ENV-SEED.h5.
        episodes: How many to play.
        steps: The most steps in each. Default: 10 for balls, pong and space_invaders, and otherwise 100.
        seed: Seeds the starts and the actions.
        size: Cells along the side of a grid, or the box of balls in tens of pixels.
        objects: Objects in shapes, cubes or balls.
        image_size: Resizes a Gymnasium environment's frames to this square.
    """
    from pyrep import data
    from pyrep.storage import check_new

    out = out or Path(f"{env.replace('/', '-')}-{seed}.h5")
    check_new(out)
    if steps is None:
        steps = 10 if env in ("balls", "pong", "space_invaders") else 100
    played = data.collect(env, episodes, steps, seed=seed, size=size, objects=objects, image_size=image_size)
    data.save(played, out)
    print(
        f"Wrote {played.transitions:,} transitions in {len(played):,} episodes to {out} "
        f"({out.stat().st_size / 1e6:.1f} MB)"
    )


def import_checkpoint(
    method: Positional[Literal["cswm"]],
    checkpoint: Annotated[Positional[Path], tyro.conf.arg(metavar="MODEL.pt")],
    out: Path | None = None,
    actions: Literal["per-slot", "copied", "none"] | None = None,
) -> None:
    """Makes a run from a checkpoint of the authors' code.

    Args:
        method: Whose checkpoint it is.
        checkpoint: Their model.pt.
        out: The run's folder, which must be new or empty.
        actions: How it was trained. Default: copied for the medium extractor, and otherwise per-slot.
    """
    run = package_of(method).import_checkpoint(checkpoint, out, actions=actions)
    print(f"The run is in {run}, with actions {package_of(method).load(run).config.actions}")


def sweep(
    file: Annotated[Positional[Path], tyro.conf.arg(metavar="FILE.toml")],
    out: Path | None = None,
    address: str | None = None,
    cpus: int | None = None,
    gpus: float | None = None,
    dry_run: bool = False,
) -> None:
    """Runs a grid of experiments on Ray. Run it again to finish what is left.

    Args:
        file: A method and its settings. Each list is an axis of the grid.
        out: The folder for all runs, which every node must see. Default: the file's own key, or runs/NAME.
        address: Of a Ray cluster, as HOST:PORT or auto. Default: this machine alone.
        cpus: Cores for each run. Default: the file's own key, or 1.
        gpus: Each run's share of a GPU. Default: the file's own key, or 1 if there are GPUs.
        dry_run: Only list the runs.
    """
    from pyrep.sweep.plan import read_plan
    from pyrep.sweep.scheduler import run_sweep, state_of

    plan = read_plan(file, out=out, cpus=cpus, gpus=gpus)
    if dry_run:
        print(*(f"{state_of(plan.out / job.name):9}{plan.out / job.name}" for job in plan.jobs), sep="\n")
        return
    tally = run_sweep(plan, address)
    print(f"{len(tally.finished)} of {len(plan.jobs)} runs are finished, in {plan.out}")
    if tally.failed:
        failures = "".join(f"\n  {folder.name}: {cause}" for folder, cause in tally.failed.items())
        sys.exit(f"pyrep: these failed, and their output is in {plan.out / 'logs'}:{failures}")


def report(
    runs: Annotated[Positional[list[Path]], tyro.conf.arg(metavar="RUN...")], out: Path = Path("report")
) -> None:
    """Writes an HTML page, and CSV and Markdown tables.

    Args:
        runs: Runs, or folders with runs anywhere inside.
        out: The folder to write in. An earlier report there is replaced.
    """
    from pyrep.report import write_report

    print(*write_report(runs, out), sep="\n")


def doctor() -> None:
    """Prints what is installed, and checks every op on every device."""
    from pyrep.doctor import main

    sys.exit(main())


COMMANDS: dict[str, Callable[..., None]] = {
    "train": train,
    "resume": resume,
    "eval": evaluate,
    "sweep": sweep,
    "report": report,
    "collect": collect,
    "import": import_checkpoint,
    "doctor": doctor,
}


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    listing = "\n".join(f"  {name:9}{str(command.__doc__).splitlines()[0]}" for name, command in COMMANDS.items())
    parser = argparse.ArgumentParser(
        "pyrep", epilog=f"commands:\n{listing}", formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=COMMANDS)
    name = parser.parse_args(argv[:1]).command
    try:
        if name == "train":
            train(argv[1:])
        else:
            tyro.cli(COMMANDS[name], args=argv[1:], prog=f"pyrep {name}")
    except (InputError, DivergedError, ImportError, OSError) as error:
        sys.exit(f"pyrep: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
