"""The Redis commands that the product uses, on the virtual clock. Its scripts run as shipped, in Lua 5.1."""

import time
import zlib

from lupa.lua51 import LuaRuntime
from redis.exceptions import ResponseError

SCAN_PAGES = 2
_lua = LuaRuntime(encoding=None)
_compiled = {}


def _bytes(value):
    return value if type(value) is bytes else str(value).encode()


def _to_lua(reply):
    if type(reply) is list:
        return _lua.table(*map(_to_lua, reply))
    return False if reply is None else reply


def _from_lua(value):
    if value is None or value is False:
        return None
    return value if type(value) in (bytes, int) else [_from_lua(each) for each in value.values()]


def _entry_id(text):
    milliseconds, _, number = text.partition(b"-")
    return int(milliseconds), int(number or 0)


class RedisModel:
    """A hash is a dict, a set a dict's keys, and a stream a list of (id, fields)."""

    def __init__(self, data=(), expiries=()):
        self.data = {key: value.copy() for key, value in dict(data).items()}
        self.expiries = dict(expiries)

    def copy(self):
        return RedisModel(self.data, self.expiries)

    def live_keys(self):
        return {key.decode() for key in list(self.data) if self._get(key)}

    def run(self, name, *arguments):
        return getattr(self, "_" + _bytes(name).decode().lower())(*map(_bytes, arguments))

    def _get(self, key, kind=None):
        if key in self.data and (not self.data[key] or self.expiries.get(key, 1e18) <= time.monotonic()):
            self._unlink(key)
        return self.data.setdefault(key, kind()) if kind else self.data.get(key, {})

    def _eval(self, source, count, *rest):
        if source not in _compiled:
            _compiled[source] = _lua.eval(b"function(call, KEYS, ARGV) local redis = {call = call} %s\nend" % source)
        keys = _lua.table(*rest[: int(count)])
        arguments = _lua.table(*rest[int(count) :])
        return _from_lua(_compiled[source](lambda *command: _to_lua(self.run(*command)), keys, arguments))

    def _info(self, _section):
        return b"maxmemory:0\r\nmaxmemory_policy:noeviction\r\n"

    def _time(self):
        return [b"%d" % time.time(), b"0"]

    def _unlink(self, *keys):
        for key in keys:
            self.data.pop(key, None)
            self.expiries.pop(key, None)

    def _exists(self, key):
        return int(bool(self._get(key)))

    def _rename(self, old, new):
        self.data[new] = self.data.pop(old)
        self.expiries[new] = self.expiries.pop(old, 1e18)

    def _pexpire(self, key, milliseconds):
        if self._get(key):
            self.expiries[key] = time.monotonic() + int(milliseconds) / 1000

    def _hset(self, key, *pairs):
        self._get(key, dict).update(zip(pairs[::2], pairs[1::2], strict=True))

    def _hsetnx(self, key, field, value):
        self._get(key, dict).setdefault(field, value)

    def _hincrby(self, key, field, step):
        total = int(self._hget(key, field) or 0) + int(step)
        self._hset(key, field, b"%d" % total)
        return total

    def _hget(self, key, field):
        return self._get(key).get(field)

    def _hmget(self, key, *fields):
        return list(map(self._get(key).get, fields))

    def _hgetall(self, key):
        return [part for pair in self._get(key).items() for part in pair]

    def _hdel(self, key, *fields):
        for field in fields:
            self._get(key).pop(field, None)

    _srem = _hdel

    def _sadd(self, key, *members):
        self._get(key, dict).update(dict.fromkeys(members))

    def _scard(self, key):
        return len(self._get(key))

    _xlen = _scard

    def _smembers(self, key):
        return list(self._get(key))

    def _sscan(self, key, cursor, *_):
        """As Redis's, it is sure to give only the members that stay throughout."""
        page = [member for member in self._get(key) if zlib.crc32(member) % SCAN_PAGES == int(cursor)]
        return [b"%d" % ((int(cursor) + 1) % SCAN_PAGES), page]

    def _xadd(self, key, option, _about, kept, wanted, *fields):
        if option == b"NOMKSTREAM":
            return
        entries = self._get(key, list)
        last = entries[-1][0] if entries else (0, 0)
        number = max((int(1000 * time.time()), 0), (last[0], last[1] + 1)) if wanted == b"*" else _entry_id(wanted)
        if number <= last:
            raise ResponseError("The ID specified in XADD is equal or smaller than the target stream top item")
        entries.append((number, list(fields)))
        del entries[: -int(kept)]

    def _xtrim(self, key, _minid, _about, oldest):
        if entries := self._get(key):
            entries[:] = [entry for entry in entries if entry[0] >= _entry_id(oldest)]

    def _xread(self, _count, count, *rest):
        names = rest[rest.index(b"STREAMS") + 1 :]
        found = []
        for key, after in zip(names, map(_entry_id, names[len(names) // 2 :]), strict=False):
            entries = self._get(key)
            if entries and entries[-1][0] > after:
                later = [entry for entry in entries if entry[0] > after][: int(count)]
                found.append([key, [[b"%d-%d" % number, fields] for number, fields in later]])
        return found or None
