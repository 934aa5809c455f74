-- The bucket numbers its tokens. Those below `spent` are reserved, and those below `earned` exist.
-- A caller reserves the next range, and may go when `earned` has reached its mark in that range. A
-- pause, a new rate or a settlement changes only how `earned` moves, so each caller keeps its place.
-- CLAIMS holds the gaps that cancelled callers left: the member is the start, the score the end.

local IDLE_LIFE = 60
local GAPS_SEARCHED = 8
local CRUMB = 1e-9

local burst = settings.burst
local state = load() or {
  born = now, at = now, earned = burst, spent = 0, last_mark = 0, shifts = 0,
  paused_until = 0, refusing_until = 0,
  quota = settings.quota, per = settings.per, declared = settings.declared,
}
local rate = state.quota / state.per

-- `earned` is as of `at`, which in a pause is its end. Refunds may have put it above the burst.
if now > state.at then
  local most = math.max(state.earned, state.spent + burst)
  state.earned = math.min(state.earned + (now - state.at) * rate, most)
end
state.at = math.max(now, state.paused_until)

local has_gaps = redis.call('EXISTS', CLAIMS) == 1
if has_gaps then redis.call('ZREMRANGEBYSCORE', CLAIMS, '-inf', exact(state.earned - burst)) end

local function shift()
  state.shifts = state.shifts + 1 -- tells members to wake their waiters, whose times have moved
end

-- The earliest place for `cost`, and the gap that it is in, if any.
local function find_place(cost)
  local gaps = has_gaps and redis.call('ZRANGE', CLAIMS, 0, GAPS_SEARCHED - 1, 'WITHSCORES') or {}
  for index = 1, #gaps, 2 do
    -- Tokens from further back than a full bucket would have overflowed.
    local start = math.max(tonumber(gaps[index]), state.earned - burst)
    local stop = tonumber(gaps[index + 1])
    if start + cost <= stop then return start, gaps[index], stop end
  end
  return state.spent
end

local handlers = {}

function handlers.look() end

-- Reserve `cost`, unless the wait would pass `limit`. A negative limit is none.
function handlers.take(cost, limit)
  local start, gap, stop = find_place(cost)
  -- A cost above the burst goes when the bucket is full, and leaves debt.
  local mark = start + math.min(cost, burst)
  local deficit = mark - state.earned
  local wait = state.at - now + (deficit > CRUMB and deficit / rate or 0)
  if (limit >= 0 and wait > limit) or state.refusing_until > now then return { wait } end
  if gap then
    redis.call('ZREM', CLAIMS, gap)
    if start + cost < stop then redis.call('ZADD', CLAIMS, exact(stop), exact(start + cost)) end
  else
    state.spent, state.last_mark = start + cost, mark
  end
  return { wait, start, state.born }
end

function handlers.give_back(cost, start, born)
  if born ~= state.born or cost == 0 then return end
  local stop = start + cost
  local before = redis.call('ZRANGEBYSCORE', CLAIMS, exact(start), exact(start))[1]
  local after = redis.call('ZSCORE', CLAIMS, exact(stop))
  if before then start = tonumber(before) end
  if after then
    redis.call('ZREM', CLAIMS, exact(stop))
    stop = tonumber(after)
  end
  if stop < state.spent and state.last_mark <= state.earned then
    -- Nobody waits, so there are no places to keep. What has not overflowed is simply there again.
    redis.call('ZREM', CLAIMS, exact(start))
    state.earned = state.earned + math.max(0, stop - math.max(start, state.earned - burst))
  elseif stop < state.spent then
    redis.call('ZADD', CLAIMS, exact(stop), exact(start))
    has_gaps = true
  else
    redis.call('ZREM', CLAIMS, exact(start))
    state.earned = math.min(state.earned, start + math.max(burst, state.earned - state.spent))
    state.spent, state.last_mark = start, math.min(state.last_mark, start)
  end
end

-- Refund `amount`, or charge it if negative. What a reservation did not use is kept above the burst.
function handlers.settle(amount)
  local most = math.max(state.earned, state.spent + math.max(burst, state.quota))
  state.earned = math.min(state.earned + amount, most)
  shift()
end

function handlers.pause(seconds, refusing_for)
  if refusing_for > 0 then state.refusing_until = now + refusing_for end
  if now + seconds > state.at then
    -- Debt is paid off during a pause, but no burst is saved up for its end, nor for waiters.
    if state.last_mark <= state.earned then
      state.earned = math.min(state.earned + (now + seconds - state.at) * rate, state.spent + 1)
    end
    state.at, state.paused_until = now + seconds, now + seconds
  end
  shift()
end

function handlers.set_rate(quota, per)
  state.quota, state.per, rate = quota, per, quota / per
  state.earned = math.min(state.earned, state.spent + math.max(burst, quota))
  shift()
end

-- `set_rate` holds until a member comes that was constructed with another rate.
if state.declared ~= settings.declared then
  state.declared = settings.declared
  handlers.set_rate(settings.quota, settings.per)
end

return run(handlers, function()
  local full_in = state.at - now + math.max(0, state.spent + burst - state.earned) / rate
  save(state)
  expire(STATE, full_in + IDLE_LIFE)
  if has_gaps then expire(CLAIMS, full_in + IDLE_LIFE) end
  return {
    state.born, state.shifts, state.earned, state.spent, state.quota, state.per,
    state.at - now, math.max(0, state.refusing_until - now),
  }
end)
