-- Holders and waiters stand in one line, CLAIMS, scored by arrival in microseconds: the first
-- `limit` hold the slots. STATE holds the same leases, scored by expiry.
--
-- A member lists only its first `settings.window` waiters, which it names in each batch. It lists
-- each of the others when there is room, at the place that its time of arrival gives it.
--
-- STUCK lists the members whose holders all wait for a second slot, as MEMBER:SLOTS by expiry.

local STUCK = KEYS[5]
local STUCK_LIFE = math.min(1, settings.lease)

local limit, expiry = settings.limit, exact(now + settings.lease)

local function remove(...)
  redis.call('ZREM', CLAIMS, ...)
  redis.call('ZREM', STATE, ...)
end

local function score_at(rank)
  return tonumber(redis.call('ZRANGE', CLAIMS, rank, rank, 'WITHSCORES')[2]) or 0
end

local latest_own = 0

-- Join the line `age` seconds ago, but behind the holders and this member's earlier waiters.
local function insert(name, age)
  local ahead = score_at(age == 0 and -1 or math.min(limit, redis.call('ZCARD', CLAIMS)) - 1)
  latest_own = math.max(math.floor((now - age) * 1e6), ahead + 1, latest_own + 1)
  redis.call('ZADD', CLAIMS, exact(latest_own), name)
  redis.call('ZADD', STATE, expiry, name)
end

local expired = redis.call('ZRANGEBYSCORE', STATE, '-inf', exact(now), 'LIMIT', 0, MOST_SWEPT)
if expired[1] then remove(unpack(expired)) end

-- If STATE was evicted, each place gets a new lease, so that those of the dead still expire.
if redis.call('ZCARD', CLAIMS) > redis.call('ZCARD', STATE) then
  for rank = 0, redis.call('ZCARD', CLAIMS) - 1, MOST_SWEPT do
    local leases = {}
    for index, name in ipairs(redis.call('ZRANGE', CLAIMS, rank, rank + MOST_SWEPT - 1)) do
      leases[2 * index - 1], leases[2 * index] = expiry, name
    end
    redis.call('ZADD', STATE, 'NX', unpack(leases))
  end
end

if settings.known then
  for _, name in ipairs(orphans(settings.known)) do remove(name) end
end

-- Renewal also restores what the store has lost, or never heard of. Holders go to the front.
for _, number in ipairs(settings.holders or {}) do
  redis.call('ZADD', CLAIMS, 0, lease_name(number))
  redis.call('ZADD', STATE, expiry, lease_name(number))
end

local listed = {}
for index, waiter in ipairs(settings.waiters or {}) do
  local name = lease_name(waiter[1])
  local score = redis.call('ZSCORE', CLAIMS, name)
  if not score then
    insert(name, waiter[2])
  else
    latest_own = math.max(latest_own, tonumber(score))
    if settings.renews_waiters then redis.call('ZADD', STATE, expiry, name) end
  end
  listed[index] = waiter[1]
end
local has_unlisted = settings.has_unlisted

-- Whether such members hold every slot. Only the one that completes the deadlock is told.
local function is_deadlocked(own_slots)
  redis.call('ZREMRANGEBYSCORE', STUCK, '-inf', exact(now))
  local slots = own_slots
  for _, name in ipairs(redis.call('ZRANGE', STUCK, 0, -1)) do
    if own_number(name) then
      redis.call('ZREM', STUCK, name)
    else
      slots = slots + tonumber(name:match('%d+$'))
    end
  end
  if own_slots > 0 and slots < limit then
    redis.call('ZADD', STUCK, exact(now + STUCK_LIFE), lease_name(own_slots))
    expire(STUCK, STUCK_LIFE)
  end
  return own_slots > 0 and slots >= limit
end

local handlers = {}

function handlers.look() end

-- Reply with 1 for a slot, 0 for a wait, or nothing.
function handlers.join(number, may_wait)
  if not has_unlisted and redis.call('ZCARD', CLAIMS) < limit then
    insert(lease_name(number), 0)
    return { 1 }
  elseif may_wait then
    has_unlisted = has_unlisted or #listed >= settings.window
    if not has_unlisted then
      insert(lease_name(number), 0)
      listed[#listed + 1] = number
    end
    return { 0 }
  end
end

function handlers.leave(number)
  remove(lease_name(number))
end

return run(handlers, function()
  local latest = redis.call('ZRANGE', STATE, -1, -1, 'WITHSCORES')[2]
  if latest then
    expire(STATE, math.max(0, latest - now))
    expire(CLAIMS, math.max(0, latest - now))
  end
  local granted = {}
  for _, number in ipairs(listed) do
    local rank = redis.call('ZRANK', CLAIMS, lease_name(number))
    if rank and rank < limit then granted[#granted + 1] = number end
  end
  local deadlocked = settings.stuck and is_deadlocked(settings.stuck)
  return { math.min(limit, redis.call('ZCARD', CLAIMS)), granted, deadlocked and 1 or 0 }
end)
