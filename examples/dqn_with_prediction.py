"""A plain DQN on CartPole. The three commented steps add MPR's prediction loss."""

import copy

import gymnasium
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyrep.nn import MomentumPrediction

WIDTH, K, WARMUP = 64, 3, 500


class Transition(nn.Module):
    def __init__(self, actions: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(actions, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU())

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        return self.mlp(torch.cat([states, self.embed(actions)], 1))


def train(steps: int = 10_000) -> tuple[list[int], list[float]]:
    """The episodes' lengths, and each update's prediction loss."""
    torch.manual_seed(0)
    env = gymnasium.make("CartPole-v1")
    encoder, head = (
        nn.Sequential(nn.Linear(4, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()),
        nn.Linear(WIDTH, 2),
    )
    q = nn.Sequential(encoder, head)
    target = copy.deepcopy(q)
    # 1. Share the encoder with the prediction module, and optimise both.
    prediction = MomentumPrediction(encoder, Transition(2), nn.Linear(WIDTH, 32), nn.Linear(32, 32))
    optimiser = torch.optim.Adam(nn.ModuleList([q, prediction]).parameters(), 1e-3)

    seen, reached = torch.zeros(2, steps, 4)
    actions, (fell, ended) = torch.zeros(steps, dtype=torch.long), torch.zeros(2, steps, dtype=torch.bool)
    observation, lengths, losses = env.reset(seed=0)[0], [0], []
    for t in range(steps):
        seen[t] = torch.from_numpy(observation)
        explore = torch.rand(()) < max(0.05, 1 - 3 * t / steps)
        actions[t] = torch.randint(2, ()) if explore else q(seen[t]).argmax()
        observation, _, terminated, truncated, _ = env.step(actions[t].item())
        reached[t], fell[t], ended[t] = torch.from_numpy(observation), terminated, terminated or truncated
        lengths[-1] += 1
        if ended[t]:
            observation, lengths = env.reset()[0], [*lengths, 0]
        if t < WARMUP:
            continue

        now = torch.randint(t - K, (64,))
        states = encoder(seen[now])
        wanted = 1 + 0.98 * ~fell[now] * target(reached[now]).amax(1).detach()
        loss = F.smooth_l1_loss(head(states).gather(1, actions[now, None])[:, 0], wanted)
        # 2. Predict the next K observations.
        window = now + torch.arange(K)[:, None]
        extra = prediction(states, actions[window], seen[window + 1], ended=ended[window]).loss
        optimiser.zero_grad()
        (loss + 2 * extra).backward()
        optimiser.step()
        # 3. Move the momentum copies.
        prediction.update_targets()
        losses.append(extra.item())
        if t % 100 == 0:
            target.load_state_dict(q.state_dict())
    return lengths[:-1], losses


if __name__ == "__main__":
    lengths, _ = train()
    print(f"mean episode length: {sum(lengths[:10]) / 10:.0f} at first, {sum(lengths[-10:]) / 10:.0f} at the end")
