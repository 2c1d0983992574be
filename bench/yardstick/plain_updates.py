"""One training update of each agent in tidy, plain PyTorch, at the papers' sizes, on random batches.

These are speed baselines only: each does a real update's arithmetic, but no sampling, acting or logging.

    python -m bench.yardstick.plain_updates cswm-shapes|cswm-pong|cswm-cubes|mpr|care
        [--compile] [--bf16] [--device cuda]
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.yardstick import plain_ops

Update = Callable[[], None]
Wrap = Callable[[Callable], Callable]


def normed_mlp(inputs: int, outputs: int, width: int = 512) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU(),
        nn.Linear(width, outputs),
    )  # fmt: skip


def mlp(*sizes: int) -> nn.Sequential:
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def descend(optimiser: torch.optim.Optimizer, loss: Tensor, clip: float | None = None) -> None:
    parameters = optimiser.param_groups[0]["params"]
    optimiser.zero_grad()
    loss.backward(inputs=parameters)
    if clip:
        nn.utils.clip_grad_norm_(parameters, clip)
    optimiser.step()


def cswm(task: str, wrap: Wrap) -> Update:
    def block(*args, **kwargs) -> list[nn.Module]:
        return [nn.Conv2d(*args, **kwargs), nn.BatchNorm2d(32), nn.ReLU()]

    channels, slots, dim, actions, pixels, layers = {
        "shapes": (3, 5, 2, 4, 25, [*block(3, 32, 10, 10), nn.Conv2d(32, 5, 1)]),
        "pong": (6, 3, 4, 6, 100, [*block(6, 32, 9, padding=4), nn.Conv2d(32, 3, 5, 5)]),
        "cubes": (3, 5, 2, 4, 2500, [*block(3, 32, 3, 1, 1), *block(32, 32, 3, 1, 1), *block(32, 32, 3, 1, 1),
                                     nn.Conv2d(32, 5, 3, 1, 1)]),
    }[task]  # fmt: skip
    encode = nn.Sequential(*layers, nn.Sigmoid(), nn.Flatten(2), normed_mlp(pixels, dim))
    edge, node = normed_mlp(2 * dim, 512), normed_mlp(dim + actions + 512, dim)
    optimiser = torch.optim.Adam(nn.ModuleList([encode, edge, node]).parameters(), 5e-4, fused=True)
    before, after = torch.rand(2, 1024, channels, 50, 50)
    action = F.one_hot(torch.randint(actions, (1024, slots)), actions).float()

    @wrap
    def loss(order: Tensor) -> Tensor:
        z, z_next = encode(before), encode(after)
        change = node(torch.cat([z, action, plain_ops.edge_messages(z, *edge.parameters())], -1))
        return plain_ops.hinge_loss(z + change, z_next, z[order])

    return lambda: descend(optimiser, loss(torch.randperm(1024, device=before.device)))


class Noisy(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.weight_sd = nn.Parameter(torch.full_like(self.weight, 0.5 / inputs**0.5))
        self.bias_sd = nn.Parameter(torch.full_like(self.bias, 0.5 / outputs**0.5))

    def forward(self, x: Tensor) -> Tensor:
        out, into = (e.sign() * e.abs().sqrt() for e in [torch.randn(n, device=x.device) for n in self.weight.shape])
        return F.linear(x, self.weight + self.weight_sd * out.outer(into), self.bias + self.bias_sd * out)


def mpr(wrap: Wrap, batch: int = 32, depth: int = 5, actions: int = 6) -> Update:
    encoder = nn.Sequential(
        nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU()
    )
    transition = nn.Sequential(
        nn.Conv2d(64 + actions, 64, 3, 1, 1), nn.ReLU(), nn.BatchNorm2d(64), nn.Conv2d(64, 64, 3, 1, 1), nn.ReLU()
    )
    value, advantage = (nn.Sequential(Noisy(3136, 256), nn.ReLU(), Noisy(256, n)) for n in (51, 51 * actions))
    predictor = nn.Linear(512, 512)
    tracked = [*encoder.parameters(), value[0].weight, value[0].bias, advantage[0].weight, advantage[0].bias]
    slow_encoder = copy.deepcopy(encoder).requires_grad_(False)
    slow_projection = [p.detach().clone() for p in tracked[-4:]]
    everything = nn.ModuleList([encoder, transition, value, advantage, predictor])
    optimiser = torch.optim.Adam(everything.parameters(), 1e-4, eps=1.5e-4, fused=True)
    frames = torch.randint(256, (depth + 2, batch, 4, 84, 84), dtype=torch.uint8)
    action, returns = torch.randint(actions, (depth, batch)), torch.randn(batch, 1)
    atoms, rows = torch.linspace(-10, 10, 51), torch.arange(batch)

    def embed(net: nn.Module, x: Tensor) -> Tensor:
        n, device = len(x), x.device
        ys, xs = (torch.arange(84, device=device) + torch.randint(-4, 5, (2, n, 1), device=device)).clamp(0, 83)
        x = x.gather(2, ys[:, None, :, None].expand_as(x)).gather(3, xs[:, None, None].expand_as(x))
        return rescale(net(x * ((1 + 0.05 * torch.randn(n, 1, 1, 1, device=device).clamp(-2, 2)) / 255)))

    def rescale(z: Tensor) -> Tensor:
        low, high = z.amin((1, 2, 3), True), z.amax((1, 2, 3), True)
        return (z - low) / (high - low + 1e-5)

    def log_probs(z: Tensor) -> Tensor:
        gain = advantage(z.flatten(1)).view(-1, actions, 51)
        return (value(z.flatten(1))[:, None] + gain - gain.mean(1, True)).float().log_softmax(-1)

    def project(z: Tensor, p: list[Tensor]) -> Tensor:
        return torch.cat([F.linear(z.flatten(1), *p[:2]), F.linear(z.flatten(1), *p[2:])], -1)

    @wrap
    def loss() -> Tensor:
        with torch.no_grad():
            best = (log_probs(embed(encoder, frames[-1])).exp() * atoms).sum(-1).argmax(1)
            mass = log_probs(embed(encoder, frames[-1]))[rows, best].exp()
            moved = (returns + 0.99**10 * atoms).clamp(-10, 10)
            wanted = ((1 - (moved[:, None] - atoms[:, None]).abs() / 0.4).relu() * mass[:, None]).sum(-1)
            future = project(embed(slow_encoder, frames[1:-1].flatten(0, 1)), slow_projection)
        z = embed(encoder, frames[0])
        value_loss = -(wanted * log_probs(z)[rows, action[0]]).sum(-1).mean()
        rollout = []
        for taken in action:
            planes = F.one_hot(taken, actions)[..., None, None].expand(-1, -1, 7, 7)
            z = rescale(transition(torch.cat([z, planes], 1)))
            rollout.append(z)
        guess = predictor(project(torch.cat(rollout), tracked[-4:]))
        return value_loss + 2 * depth * plain_ops.cosine_loss(guess, future, eps=1e-3)

    def update() -> None:
        descend(optimiser, loss(), clip=10)
        plain_ops.ema_update_([*slow_encoder.parameters(), *slow_projection], tracked, decay=0.99)

    return update


def care(wrap: Wrap, tasks: int = 10, encoders: int = 6) -> Update:
    batch = 128 * tasks
    context, actor = mlp(768, 50, 50), mlp(100, 400, 400, 400, 8)
    critic = nn.ModuleDict({
        "mixture": nn.ModuleList(mlp(39, 50, 50) for _ in range(encoders)),
        "q": nn.ModuleList(mlp(104, 400, 400, 400, 1) for _ in range(2)),
    })  # fmt: skip
    slow = copy.deepcopy(critic).requires_grad_(False)
    log_alpha = torch.zeros(tasks, requires_grad=True)
    critic_optimiser = torch.optim.Adam([*critic.parameters(), *context.parameters()], 3e-4, fused=True)
    actor_optimiser = torch.optim.Adam([*actor.parameters(), log_alpha], 3e-4, fused=True)
    text, task = torch.randn(tasks, 768), torch.arange(batch) % tasks
    (state, next_state), action, reward = torch.randn(2, batch, 39), torch.rand(batch, 4), torch.rand(batch)

    def features(net: nn.ModuleDict, x: Tensor) -> Tensor:
        c = context(text)[task]
        codes = torch.stack([encode(x) for encode in net["mixture"]], 1)
        attention = (codes * c.detach()[:, None]).sum(-1, True).softmax(1)
        return torch.cat([(attention * codes).sum(1), c], -1)

    def act(x: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw = actor(x).float().chunk(2, -1)
        log_sd, noise = -20 + 11 * (raw.tanh() + 1), torch.randn_like(mean)
        a = (mean + log_sd.exp() * noise).tanh()
        return a, (-0.5 * noise**2 - log_sd - 0.9189 - (1 - a**2 + 1e-6).log()).sum(-1)

    def values(net: nn.ModuleDict, x: Tensor, a: Tensor) -> Tensor:
        return torch.cat([q(torch.cat([x, a], -1)) for q in net["q"]], -1).float()

    @wrap
    def critic_loss() -> Tensor:
        with torch.no_grad():
            a, log_p = act(features(critic, next_state))
            y = reward + 0.99 * (values(slow, features(slow, next_state), a).amin(1) - log_alpha.exp()[task] * log_p)
        return (values(critic, features(critic, state), action) - y[:, None]).square().mean(0).sum()

    @wrap
    def actor_loss() -> Tensor:
        with torch.no_grad():
            x = features(critic, state)
        (a, log_p), alpha = act(x), log_alpha.exp()[task]
        return (alpha.detach() * log_p - values(critic, x, a).amin(1) + alpha * (4 - log_p.detach())).mean()

    def update() -> None:
        descend(critic_optimiser, critic_loss())
        critic.requires_grad_(False)
        descend(actor_optimiser, actor_loss())
        critic.requires_grad_(True)
        plain_ops.ema_update_(list(slow.parameters()), list(critic.parameters()), decay=0.995)

    return update


UPDATES = {"mpr": mpr, "care": care} | {f"cswm-{t}": partial(cswm, t) for t in ("shapes", "pong", "cubes")}


def median_ms(
    name: str, *, compiled: bool = False, bf16: bool = False, device: str = "cpu", seconds: float = 4
) -> float:
    """Median time of one update, over at least three updates and `seconds`, after a warm-up."""

    def wrap(fn: Callable) -> Callable:
        return torch.autocast(device, torch.bfloat16, enabled=bf16)(torch.compile(fn) if compiled else fn)

    torch.set_default_device(None if device == "cpu" else device)
    update, times = UPDATES[name](wrap), []
    update()
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        update()
        if device != "cpu":
            torch.accelerator.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", choices=UPDATES)
    parser.add_argument("--compile", dest="compiled", action="store_true")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--device", default="cpu")
    print(f"{median_ms(**vars(parser.parse_args())):.1f} ms per update")
