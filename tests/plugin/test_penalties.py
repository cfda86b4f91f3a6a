import random
from types import SimpleNamespace

import pytest
import torch

from rigs.tiny_models import EOS_ID
from spectre.plugin.target.penalties import Penalties
from spectre.plugin.uploads import Uploads
from tests.doubles.penalised import PENALTIES, penalise

VOCABULARY, PROMPT = EOS_ID + 3, 3
SETTINGS = (*PENALTIES, {"min_new_tokens": 9}, {})


def new_request(setting):
    from sglang.srt.managers.schedule_batch import Req
    from sglang.srt.sampling.sampling_params import SamplingParams

    req = Req("id", "", [1] * PROMPT, SamplingParams(**setting), eos_token_ids={EOS_ID})
    req.setting = setting
    return req


@pytest.mark.parametrize("seed", range(5))
def test_every_position_is_penalised_as_if_decoded_alone_while_requests_come_go_and_are_retracted(seed):
    draw, penalties, running = random.Random(seed), Penalties(VOCABULARY, "cpu", Uploads("cpu")), []
    torch.manual_seed(seed)

    def prefill(req):
        added, scale = torch.zeros(1, VOCABULARY), torch.ones(1, VOCABULARY)
        info = SimpleNamespace(acc_additive_penalties=added, acc_scaling_penalties=scale)
        penalties.open(SimpleNamespace(reqs=[req], sampling_info=info))
        if req.output_ids:
            logits = torch.full((VOCABULARY,), 99.0)
            expected = penalise(logits, req.output_ids, **req.setting)
            torch.testing.assert_close((logits + added[0]) / scale[0], expected)
        req.output_ids.append(draw.randrange(3))
        running.append(req)

    for _ in range(60):
        if len(running) < 6:
            prefill(new_request(draw.choice(SETTINGS)))
        elif draw.random() < 0.5:
            leaving = running.pop(draw.randrange(6))
            leaving.is_retracted = True
            prefill(new_request(draw.choice(SETTINGS)))
            if draw.random() < 0.5:
                leaving.is_retracted = False
                prefill(leaving)
        width = draw.randint(1, 5)
        chains = [[req.output_ids[-1], *draw.choices(range(3), k=width - 1)] for req in running]
        positions = torch.tensor([[PROMPT + len(req.output_ids) - 1] for req in running]) + torch.arange(
            width
        )
        logits = torch.randn(len(running), width, VOCABULARY)
        expected = [
            [
                penalise(row, [*req.output_ids, *chain[1 : at + 1]], **req.setting)
                for at, row in enumerate(rows)
            ]
            for req, chain, rows in zip(running, chains, logits, strict=True)
        ]
        info = SimpleNamespace(acc_additive_penalties=torch.zeros(1))
        this_round = penalties.for_round(SimpleNamespace(reqs=running, sampling_info=info))
        this_round.apply(logits, torch.tensor(chains), positions)
        torch.testing.assert_close(logits, torch.stack([torch.stack(rows) for rows in expected]))
        accepted = [draw.randint(1, width) for _ in running]
        this_round.commit(torch.tensor(chains), torch.tensor(accepted))
        for req, chain, count in zip(running, chains, accepted, strict=True):
            req.output_ids.extend([*chain[1:count], draw.randrange(3)])
    assert len(penalties._counts) <= 4 * len(running), "the slots of requests that left were not reused"
