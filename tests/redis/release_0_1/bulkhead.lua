-- Holders and waiters stand in one line, CLAIMS, scored by arrival: the first `limit` hold the
-- slots. STATE holds the same leases, scored by expiry.

local limit = settings.limit

local function remove(name)
  redis.call('ZREM', CLAIMS, name)
  redis.call('ZREM', STATE, name)
end

local function append(name)
  local last_score = redis.call('ZRANGE', CLAIMS, -1, -1, 'WITHSCORES')[2] or 0
  redis.call('ZADD', CLAIMS, 'NX', exact(last_score + 1), name)
  redis.call('ZADD', STATE, exact(now + settings.lease), name)
end

for _, name in ipairs(redis.call('ZRANGEBYSCORE', STATE, '-inf', exact(now))) do remove(name) end

-- Renewal also restores what the store has lost, or never heard of. Holders go to the front.
if settings.holders then
  for _, number in ipairs(settings.holders) do
    redis.call('ZADD', CLAIMS, 0, lease_name(number))
    redis.call('ZADD', STATE, exact(now + settings.lease), lease_name(number))
  end
  for _, number in ipairs(settings.waiters) do append(lease_name(number)) end
end
if settings.known then
  for _, name in ipairs(orphans(settings.known)) do remove(name) end
end

local handlers = {}

function handlers.look() end

-- Reply with 1 for a slot, 0 for a place in line, or nothing.
function handlers.join(number, may_wait)
  local is_free = redis.call('ZCARD', CLAIMS) < limit
  if is_free or may_wait then
    append(lease_name(number))
    return { is_free and 1 or 0 }
  end
end

function handlers.leave(number)
  remove(lease_name(number))
end

return run(handlers, function()
  local latest = redis.call('ZRANGE', STATE, -1, -1, 'WITHSCORES')[2]
  if latest then
    expire(STATE, latest - now)
    expire(CLAIMS, latest - now)
  end
  local granted = {}
  if settings.is_waiting then
    for _, name in ipairs(redis.call('ZRANGE', CLAIMS, 0, limit - 1)) do
      granted[#granted + 1] = own_number(name) or nil
    end
  end
  return { math.min(limit, redis.call('ZCARD', CLAIMS)), granted }
end)
