"""Mutations that keep a document well formed, since coverage cannot lead a fuzzer through a decoder written in C."""

import base64
import copy
import json

import msgspec
import yaml

BATCH_GAP = b"\xc1\xc1"  # a byte that msgpack never uses
NUMBERS = [0, 1, 2, 3, 4, 16, -1, 255, 1 << 20, 1 << 24, 1 << 32, (1 << 63) - 1, (1 << 64) - 1, -(1 << 63), 0.5, 1e308]
ODD = [None, True, False, "", " ", "x", "é\n", "0", "nan", "CPU", [], {}, [[]], [None], {"": {}}, *NUMBERS]
PACKED = [base64.b64encode(b"".join(n.to_bytes(8, "little") for n in each)).decode() for each in ([0], [1, 1], [2, 3])]


def _slots(value):
    keys = ()
    if isinstance(value, dict):
        keys = list(value)
    elif isinstance(value, list):
        keys = range(len(value))
    for key in keys:
        yield value, key
        yield from _slots(value[key])


def _change(document, rng, odd):
    slots = list(_slots(document))
    holder, key = rng.choice(slots)
    other, other_key = rng.choice(slots)
    way = rng.randrange(6)
    if way == 0:
        del holder[key]
    elif way == 1:
        holder[key] = copy.deepcopy(other[other_key])
    elif way == 2 and isinstance(holder, list):
        holder.insert(rng.randrange(len(holder) + 1), copy.deepcopy(holder[key]))
    elif way == 2:
        holder[str(other_key)] = copy.deepcopy(other[other_key])
    elif way == 3 and type(holder[key]) is int:
        holder[key] += rng.choice([-2, -1, 1, 2])
    else:
        holder[key] = copy.deepcopy(rng.choice(odd))
    return document


def _one_part(data, gap, rng, change):
    parts = data.split(gap)
    at = rng.choice([index for index, part in enumerate(parts) if part.strip()])
    if rng.random() < 0.15:
        parts.insert(rng.randrange(len(parts) + 1), parts[at] if rng.random() < 0.7 else parts.pop(at))
    else:
        parts[at] = change(parts[at])
    return gap.join(parts)


def json_lines(data, rng):
    def change(line):
        start = line.find(b"{")
        if start < 0:
            return line
        return line[:start] + json.dumps(_change(json.loads(line[start:]), rng, ODD + PACKED)).encode()

    return _one_part(data, b"\n", rng, change)


def batches(data, rng):
    def change(batch):
        return msgspec.msgpack.encode(_change(msgspec.msgpack.decode(batch), rng, [*ODD, b"", b"\1" * 32]))

    return _one_part(data, BATCH_GAP, rng, change)


def yaml_document(data, rng):
    if data.count(b"*") > 8:
        raise ValueError("so many aliases may make a document huge")
    odd = [*ODD, "${SECRET}", "${file:secret}", "http://${SECRET}:x", "http://[::1", "1e999s", "--device", "~"]
    return yaml.dump(_change(yaml.load(data, yaml.CSafeLoader), rng, odd), Dumper=yaml.CSafeDumper).encode()
