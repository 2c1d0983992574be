"""One step of training: act in every task, update while they move, and store what followed."""

import statistics
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial

import numpy as np
import torch

from pyrep.agents.care import figures
from pyrep.agents.care.config import Config
from pyrep.agents.care.evaluation import Evaluation, new_pool
from pyrep.agents.care.model import Agent, Spaces
from pyrep.agents.care.playing import Episodes, Played
from pyrep.agents.care.tasks import Task
from pyrep.agents.care.text import vectors_of
from pyrep.agents.care.update import Learner
from pyrep.data.task_replay import TaskReplay
from pyrep.nn import AttentionMixture
from pyrep.run.device import build_if_fits
from pyrep.run.folder import Outcome, RunFolder
from pyrep.run.graphs import replayed_policy
from pyrep.run.monitor import Monitor
from pyrep.run.training import Training


class CareTraining(Training):
    method = "care"
    checkpointed = ("learner", "episodes", "history")
    model: Agent

    def __init__(self, config: Config, device: torch.device, tasks: Sequence[Task], trained: int) -> None:
        own = [task.name for task in tasks if task.make]  # no file can hold these
        self.config, self.name = config, config.env or (tasks[0].name if own or config.tasks else "MT10")
        vectors = (
            vectors_of([task.description for task in tasks], config.text_model) if config.context == "text" else None
        )
        self.pool = pool = new_pool(tasks, config)
        with ExitStack() as on_failure:
            on_failure.callback(pool.close)
            described = {task.name: task.description for task in tasks}
            spaces = Spaces(
                pool.state_size, pool.action_size, described, trained, 0 if vectors is None else vectors.shape[1]
            )
            capacity, row = min(config.replay_per_task, config.steps), 4 * (2 * pool.state_size + pool.action_size + 2)
            activations = 8 * config.depth * (config.critic_width or config.width)
            sizes = {
                "the replay buffer": trained * capacity * row,
                "a batch": trained * config.batch_per_task * (row + activations),
            }
            torch.manual_seed(config.seed)  # again, since a user's environment may have drawn from it
            copies = 4 + config.pcgrad * trained
            self.model = build_if_fits(partial(Agent, config, spaces, vectors), sizes, device, copies)
            self.facts = {"spaces": asdict(spaces), "own_tasks": own}
            shape = capacity, trained, pool.state_size, pool.action_size
            self.learner = Learner(self.model, TaskReplay(*shape, scale_rewards=config.scale_rewards, device=device))
            self.episodes = Episodes(pool, trained, config.episode_steps, config.seed, config.action_repeat)
            policy = partial(self.model.actions, tasks=self.learner.tasks, explore=True)
            self._act = replayed_policy(policy, self.episodes.states[:, None], device, config.graph)
            self.evaluation = Evaluation(self.model, tasks, pool, config.eval_episodes)
            on_failure.pop_all()
        self.history: list[dict[str, float]] = []
        self._played: list[Played] | None = None

    def step(self, monitor: Monitor) -> None:
        config, learner, episodes = self.config, self.learner, self.episodes
        if monitor.step % config.action_repeat:
            return  # the last action covered this step
        learning = monitor.step >= max(1, config.warmup)
        due = -(-monitor.step // config.update_every) if learning else 0
        if due and not learner.updates and self.model.scaler is not None:
            self.model.scaler.fit(learner.replay.states)
        while learner.updates < due - 1:  # such as those that the warm-up left out
            self._update(monitor)
            monitor.pause_point()
        states = episodes.states.copy()
        if learning:
            actions = self._act(states[:, None])[:, 0]
        else:
            actions = episodes.random.uniform(-1, 1, (len(states), self.pool.action_size)).astype(np.float32)
        episodes.begin(actions)
        if learner.updates < due:
            self._update(monitor)
        steps, returns = episodes.end()
        next_states, rewards, terminated = (np.array(column) for column in list(zip(*steps, strict=True))[:3])
        learner.replay.add(states, actions, rewards / config.action_repeat, next_states, terminated)
        if returns:
            monitor.record({"training_return": statistics.fmean(returns)})

    def _update(self, monitor: Monitor) -> None:
        monitor.update(self.learner.update)
        self.learner.updates += 1

    def review(self, monitor: Monitor) -> Mapping[str, float]:
        due = monitor.step % self.config.eval_every == 0 or monitor.step == monitor.total
        if not (self.config.eval_episodes and due):
            return {}
        self._played = self.evaluation.play(monitor.pause_point)
        if monitor.step < monitor.total:
            self.episodes.restored()
        scores = self.evaluation.scores(self._played)
        self.history.append({"step": monitor.step} | scores)
        return scores

    def finish(self, folder: RunFolder) -> Outcome:
        agent, metrics, pictures = self.model, dict(self.history[-1]) if self.history else {}, {}
        metrics.pop("step", None)
        for kind in [kind for kind in ("success", "return") if kind in metrics]:
            best = max(self.history, key=lambda scores: scores.get(kind, -np.inf))
            metrics |= {f"best_{kind}": best[kind], f"best_{kind}_step": best["step"]}
        if self.history:
            pictures["success"] = figures.success_figure(agent, self.history)
        if self.config.context in ("text", "table") and len(agent.names) > 1:
            pictures["similarity"] = figures.similarity_figure(agent)
        if self.history and isinstance(agent.encoder, AttentionMixture):
            pictures["attention"] = figures.attention_figure(
                agent, agent.encoder, self._played or self.evaluation.play()
            )
        for name, figure in pictures.items():
            figure.savefig(folder.path / f"{name}.png", dpi=100)
        return Outcome(metrics, self.evaluation.protocol())

    def close(self) -> None:
        self.pool.close()
