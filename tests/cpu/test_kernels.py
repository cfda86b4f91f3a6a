import struct

import torch

from spectre.cpu.kernels import assign_request_slots, murmur_hash32


def murmur3(data):
    """MurmurHash3_x86_32 with seed 0, for whole words."""

    def rotate(word, bits):
        return (word << bits | word >> (32 - bits)) % 2**32

    state = 0
    for (word,) in struct.iter_unpack("<I", data):
        state ^= rotate(word * 0xCC9E2D51 % 2**32, 15) * 0x1B873593 % 2**32
        state = (rotate(state, 13) * 5 + 0xE6546B64) % 2**32
    state ^= len(data)
    state = (state ^ state >> 16) * 0x85EBCA6B % 2**32
    state = (state ^ state >> 13) * 0xC2B2AE35 % 2**32
    return state ^ state >> 16


def test_hash_is_murmur3_of_seed_position_and_column():
    assert (murmur3(b"test"), murmur3(bytes(4))) == (0xBA6BD213, 0x2362F9DE)
    seeds, positions, columns = [0, 42, 2**40 + 7, -1], [0, 5, 100_000, 3], [0, 1, 151_935]
    hashed = murmur_hash32(
        torch.tensor(seeds).to(torch.uint64), torch.tensor(positions), torch.tensor(columns)
    )
    assert hashed.dtype == torch.uint32
    assert hashed.tolist() == [
        [murmur3(struct.pack("<qII", seed, position, column)) for column in columns]
        for seed, position in zip(seeds, positions, strict=True)
    ]


def test_slots_are_dealt_to_requests_in_order():
    table = torch.zeros(4, 5, dtype=torch.int32)
    starts, ends = torch.tensor([1, 2, 4], dtype=torch.int32), torch.tensor([4, 2, 5], dtype=torch.int32)
    assign_request_slots(torch.tensor([3, 0, 1]), table, starts, ends, torch.tensor([10, 11, 12, 13]), 3)
    assert table.tolist() == [[0] * 5, [0, 0, 0, 0, 13], [0] * 5, [0, 10, 11, 12, 0]]
