-- What every guard's script begins with. Such a script ends with `return run(...)`.
-- ARGV is the member, its batch's number, and the JSON of [settings, operations].

local REPLY, FLEET, STATE, CLAIMS = unpack(KEYS)
local member, batch = ARGV[1], tonumber(ARGV[2])

-- Longer than a client goes on retrying.
local REPLY_LIFE = 120
-- A member that is silent for this long no longer counts towards the fleet.
local MEMBER_LIFE = 30

local last = redis.call('HMGET', REPLY, 'batch', 'reply')
if last[1] and batch <= tonumber(last[1]) then
  return last[2] -- a repeat; nobody awaits the reply to an older one
end

local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local settings, operations = unpack(cjson.decode(ARGV[3]))

-- Lua's own conversion, and cjson's, keep only 14 digits.
local function exact(number)
  return string.format(number % 1 == 0 and math.abs(number) < 2 ^ 53 and '%d' or '%.17g', number)
end

local function encode(value)
  if type(value) == 'number' then return exact(value) end
  local items = {}
  for index, item in ipairs(value) do items[index] = encode(item) end
  return '[' .. table.concat(items, ',') .. ']'
end

local function expire(key, seconds)
  redis.call('PEXPIRE', key, string.format('%d', math.ceil(math.min(seconds, 1e9) * 1000)))
end

local stored = {}

-- STATE as a table of numbers, or nil.
local function load()
  local fields, state = redis.call('HGETALL', STATE), {}
  for index = 1, #fields, 2 do
    local field, value = fields[index], tonumber(fields[index + 1])
    state[field], stored[field] = value, value
  end
  return fields[1] and state
end

local function save(state)
  local fields = {}
  for field, value in pairs(state) do
    if value ~= stored[field] then
      fields[#fields + 1] = field
      fields[#fields + 1] = exact(value)
    end
  end
  if fields[1] then redis.call('HSET', STATE, unpack(fields)) end
end

-- A lease is named by its member and a number of that member's.
local function lease_name(number)
  return member .. ':' .. exact(number)
end

local function own_number(name)
  return name:sub(1, #member + 1) == member .. ':' and tonumber(name:sub(#member + 2))
end

-- The leases that this member has in CLAIMS but no longer knows of, as their release was lost.
local function orphans(known)
  local is_known, found = {}, {}
  for _, number in ipairs(known) do is_known[number] = true end
  for _, name in ipairs(redis.call('ZRANGE', CLAIMS, 0, -1)) do
    local number = own_number(name)
    if number and not is_known[number] then found[#found + 1] = name end
  end
  return found
end

-- Apply the operations. `finish` stores the state, and returns the news for the member.
local function run(handlers, finish)
  local replies = {}
  for index, operation in ipairs(operations) do
    replies[index] = handlers[operation[1]](unpack(operation, 2)) or {}
  end
  local news = finish()

  redis.call('ZADD', FLEET, exact(now + MEMBER_LIFE), member)
  redis.call('ZREMRANGEBYSCORE', FLEET, '-inf', exact(now))
  expire(FLEET, MEMBER_LIFE)
  local reply = encode({ now, redis.call('ZCARD', FLEET), news, replies })
  redis.call('HSET', REPLY, 'batch', ARGV[2], 'reply', reply)
  expire(REPLY, REPLY_LIFE)
  return reply
end

