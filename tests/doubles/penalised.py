"""Greedy decoding with penalties, a token at a time. Under overlap, SGLang's own counts lag by a token."""

import functools
from collections import Counter

import torch

from rigs.tiny_models import EOS_ID

PENALTIES = (
    {"frequency_penalty": 2},
    {"frequency_penalty": -2},
    {"presence_penalty": -2},
    {"repetition_penalty": 1.9},
    {"frequency_penalty": 0.5, "presence_penalty": -1.5, "repetition_penalty": 0.8},
)


def penalise(logits, reply, frequency_penalty=0, presence_penalty=0, repetition_penalty=1, min_new_tokens=0):
    logits = logits.clone()
    for token, count in Counter(reply).items():
        value = logits[token] - frequency_penalty * count - presence_penalty
        logits[token] = value * repetition_penalty if value < 0 else value / repetition_penalty
    if len(reply) < min_new_tokens:
        logits[EOS_ID] = -torch.inf
    return logits


@functools.cache
def _model(folder):
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)  # A second would spin while the servers need its core.
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@functools.cache
@torch.inference_mode()
def _logits(folder, tokens):
    return _model(folder)(torch.tensor([tokens])).logits[0, -1].clone()


def penalised_reply(folder, prompt, count, begun=(), logit_bias=None, noise=lambda position: 0, **penalties):
    reply = list(begun)
    while len(reply) < count and EOS_ID not in reply:
        logits = penalise(_logits(folder, (*prompt, *reply)), reply, **penalties)
        for token, bias in (logit_bias or {}).items():
            logits[int(token)] += bias
        reply.append(int((logits + noise(len(prompt) + len(reply) - 1)).argmax()))
    return reply
