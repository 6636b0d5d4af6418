"""The Lua scripts that keep a worker's lease, sets and stream in step.

Except for STAGE, KEYS are: lease, blocks, host, changes. ARGV starts with: epoch, lease time in ms.
"""

# What the scripts return.
OK = 0
OUT_OF_STEP = 1  # Redis does not hold what the writer expects, so the writer must send a snapshot
LEASE_TAKEN = 2  # another epoch holds the lease

_RENEW = """
local function renew(seq, status)
  -- With its epoch and number, since a writer of an earlier release would leave this field as it is.
  local sizes = table.concat({ARGV[1], seq, redis.call('SCARD', KEYS[2]), redis.call('SCARD', KEYS[3])}, ' ')
  redis.call('HSET', KEYS[1], 'epoch', ARGV[1], 'seq', seq, 'status', status, 'sizes', sizes)
  redis.call('PEXPIRE', KEYS[1], ARGV[2])
  -- The data outlives the lease, so that a reader who finds the lease finds the data.
  for i = 2, 4 do redis.call('PEXPIRE', KEYS[i], 2 * ARGV[2]) end
end
"""

_APPLY = """
local function apply(command, key, packed)
  if #packed == 0 then return end
  local members = {}
  for i = 1, #packed, 8 do members[#members + 1] = string.sub(packed, i, i + 7) end
  redis.call(command, key, unpack(members))
end
"""

# KEYS: the two staging sets. ARGV: their lifetime in ms, and one page of a snapshot: device, host.
STAGE = (
    _APPLY
    + """
apply('SADD', KEYS[1], ARGV[2])
apply('SADD', KEYS[1], ARGV[3])
apply('SADD', KEYS[2], ARGV[3])
for i = 1, 2 do redis.call('PEXPIRE', KEYS[i], ARGV[1]) end
"""
)

# ARGV[3:]: status, the number and the two set sizes that Redis should hold, the stream's cap, and then for each
# change: number, message, device, host, gone.
APPEND = (
    _RENEW
    + _APPLY
    + """
local lease = redis.call('HMGET', KEYS[1], 'epoch', 'seq')
if lease[1] and lease[1] ~= ARGV[1] then return 2 end
if lease[2] ~= ARGV[4] or redis.call('SCARD', KEYS[2]) ~= tonumber(ARGV[5])
    or redis.call('SCARD', KEYS[3]) ~= tonumber(ARGV[6]) then
  return 1
end
local seq = ARGV[4]
for i = 8, #ARGV, 5 do
  seq = ARGV[i]
  redis.call('XADD', KEYS[4], 'MAXLEN', '~', ARGV[7], seq .. '-0', 'change', ARGV[i + 1])
  apply('SADD', KEYS[2], ARGV[i + 2])
  apply('SREM', KEYS[3], ARGV[i + 2])
  apply('SADD', KEYS[2], ARGV[i + 3])
  apply('SADD', KEYS[3], ARGV[i + 3])
  apply('SREM', KEYS[2], ARGV[i + 4])
  apply('SREM', KEYS[3], ARGV[i + 4])
end
renew(seq, ARGV[3])
return 0
"""
)

# KEYS[5:]: the two staging sets. ARGV[3:]: status, number, the two set sizes, and 1 to take another epoch's lease.
SWAP = (
    _RENEW
    + """
local holder = redis.call('HGET', KEYS[1], 'epoch')
if holder and holder ~= ARGV[1] and ARGV[7] ~= '1' then return 2 end
if redis.call('SCARD', KEYS[5]) ~= tonumber(ARGV[5]) or redis.call('SCARD', KEYS[6]) ~= tonumber(ARGV[6]) then
  return 1
end
redis.call('UNLINK', KEYS[2], KEYS[3], KEYS[4])
for i = 2, 3 do
  if redis.call('EXISTS', KEYS[i + 3]) == 1 then redis.call('RENAME', KEYS[i + 3], KEYS[i]) end
end
renew(ARGV[4], ARGV[3])
return 0
"""
)

RESIGN = """
if redis.call('HGET', KEYS[1], 'epoch') ~= ARGV[1] then return 2 end
redis.call('UNLINK', KEYS[1], KEYS[2], KEYS[3], KEYS[4])
return 0
"""
