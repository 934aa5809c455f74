-- The bucket numbers its tokens. Those below `spent` are reserved, and those below `earned` exist.
-- A caller reserves the next range, and may go when `earned` has reached its mark in that range. A
-- pause, a new rate or a settlement changes only how `earned` moves, so each caller keeps its place.
-- CLAIMS holds the gaps that cancelled callers left: the member is the start, the score the end.
--
-- A member's waiting reservations stand under one lease, which it renews. PLACES lists them, and
-- LEASES holds the expiries. When a lease lapses, its places become gaps. A member that comes back
-- to a lapsed lease begins a new term, and reserves again.

local PLACES, LEASES = unpack(KEYS, 5)

local IDLE_LIFE = 60
local GAPS_SEARCHED = 8
local EPSILON = 1e-9
-- The score of a lease whose places are being freed.
local LAPSED = 0
-- A gap of fewer seconds is left to newcomers, as moving up would gain a waiter little.
local LONG_GAP = 1

local burst = settings.burst
local state = load()
if not state then
  redis.call('DEL', CLAIMS) -- an eviction may have left it behind
  state = {
    born = now, at = now, earned = burst, spent = 0, last_mark = 0, shifts = 0,
    paused_until = 0, refusing_until = 0,
    quota = settings.quota, per = settings.per, declared = settings.declared,
  }
end
if not state.leased then -- whichever release made this state, older places are not its own
  redis.call('DEL', PLACES, LEASES)
  state.leased = 1
end
local rate = state.quota / state.per
-- A hint counts only in the pause that it caused.
if state.paused_until <= now or not state.hinted_until then state.hinted_until = 0 end

-- `earned` is as of `at`, which in a pause is its end. Refunds may have put it above the burst.
if now > state.at then
  local most = math.max(state.earned, state.spent + burst)
  state.earned = math.min(state.earned + (now - state.at) * rate, most)
end
state.at = math.max(now, state.paused_until)

local has_gaps = redis.call('EXISTS', CLAIMS) == 1
if has_gaps then redis.call('ZREMRANGEBYSCORE', CLAIMS, '-inf', exact(state.earned - burst)) end

local term, has_lease = settings.term, false
if settings.has_places then
  has_lease = tonumber(redis.call('ZSCORE', LEASES, lease_name(term)) or LAPSED) ~= LAPSED
  if not has_lease then
    redis.call('ZADD', LEASES, LAPSED, lease_name(term)) -- in case LEASES was evicted
    term = term + 1
  end
end
local lease = lease_name(term)

local function shift()
  state.shifts = state.shifts + 1 -- tells members of release 0.1 to wake their waiters, whose times have moved
end

-- A cost above the burst goes when the bucket is full, and leaves debt.
local function mark_of(cost, start)
  return start + math.min(cost, burst)
end

-- All of PLACES has one score, so its names sort as text: by lease, and then by mark.
local function place_prefix(owner, mark)
  return string.format('%s %032.9f', owner, math.max(0, mark))
end

local function place_name(cost, start)
  return place_prefix(lease, mark_of(cost, start)) .. ' ' .. exact(cost) .. ' ' .. exact(start)
end

-- The first gap that `cost` fits in: its start, its end and its name.
local function find_gap(cost)
  local gaps = has_gaps and redis.call('ZRANGE', CLAIMS, 0, GAPS_SEARCHED - 1, 'WITHSCORES') or {}
  for index = 1, #gaps, 2 do
    -- Tokens from further back than a full bucket would have overflowed.
    local start = math.max(tonumber(gaps[index]), state.earned - burst)
    local stop = tonumber(gaps[index + 1])
    if start + cost <= stop then return start, stop, gaps[index] end
  end
end

local function wait_for(cost, start)
  local deficit = mark_of(cost, start) - state.earned
  return state.at - now + (deficit > EPSILON and deficit / rate or 0)
end

-- Take `cost` from `start` on, which is in the gap named `gap` or else at the end of the line.
local function reserve(cost, start, stop, gap)
  if gap then
    redis.call('ZREM', CLAIMS, gap)
    if start + cost < stop then redis.call('ZADD', CLAIMS, exact(stop), exact(start + cost)) end
  else
    state.spent, state.last_mark = start + cost, mark_of(cost, start)
  end
  local wait = wait_for(cost, start)
  if wait > 0 then
    redis.call('ZADD', PLACES, 0, place_name(cost, start))
    has_lease = true
  end
  return { wait, start, state.born, term }
end

local function free(cost, start)
  if cost == 0 then return end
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

-- Free the places of leases that have lapsed, up to a bound. Return whether there may be more.
local function free_lapsed_places()
  local room = MOST_SWEPT
  for _, owner in ipairs(redis.call('ZRANGEBYSCORE', LEASES, '-inf', exact(now), 'LIMIT', 0, 50)) do
    local first, last = '[' .. owner .. ' ', '(' .. owner .. '!'
    local names = redis.call('ZRANGEBYLEX', PLACES, first, last, 'LIMIT', 0, room)
    for _, name in ipairs(names) do
      local mark, cost, start = name:match(' (%S+) (%S+) (%S+)$')
      -- One whose turn has come may have been used.
      if tonumber(mark) > state.earned then free(tonumber(cost), tonumber(start)) end
    end
    if names[1] then redis.call('ZREM', PLACES, unpack(names)) end
    room = room - #names
    if room == 0 then
      redis.call('ZADD', LEASES, LAPSED, owner)
      return true
    end
    redis.call('ZREM', LEASES, owner)
  end
end

local function renew()
  redis.call('ZADD', LEASES, exact(now + settings.lease), lease)
end

local handlers = {}

function handlers.look() end

-- Reserve `cost`, unless the wait would pass `limit`. A negative limit is none.
function handlers.take(cost, limit)
  local start, stop, gap = find_gap(cost)
  start = start or state.spent
  local wait = wait_for(cost, start)
  if (limit >= 0 and wait > limit) or state.refusing_until > now then return { wait } end
  return reserve(cost, start, stop, gap)
end

function handlers.give_back(cost, start, born, its_term)
  if born == state.born and its_term == term then
    redis.call('ZREM', PLACES, place_name(cost, start))
    free(cost, start)
  end
end

-- Exchange a place for an earlier one, if there is any. Reply as `take` does.
function handlers.move_up(cost, start, born, its_term)
  local earlier, stop, gap = find_gap(cost)
  if born ~= state.born or its_term ~= term or not earlier or earlier > start then
    return { math.max(EPSILON, wait_for(cost, start)), start, born, its_term }
  end
  local reply = reserve(cost, earlier, stop, gap)
  handlers.give_back(cost, start, born, term)
  return reply
end

-- Refund `amount`, or charge it if negative. What a reservation did not use is kept above the burst.
function handlers.settle(amount)
  local most = math.max(state.earned, state.spent + math.max(burst, state.quota))
  state.earned = math.min(state.earned + amount, most)
  shift()
end

function handlers.pause(seconds, refusing_for, hinted_for)
  if hinted_for > 0 then state.hinted_until = math.max(state.hinted_until, now + hinted_for) end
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

if has_lease then
  renew() -- first, as a lease that is overdue still holds until somebody finds it so
  local passed = '(' .. place_prefix(lease, state.earned)
  redis.call('ZREMRANGEBYLEX', PLACES, '[' .. lease .. ' ', passed)
end
local had_backlog = state.last_mark > state.earned
local is_freeing = had_backlog and free_lapsed_places()

return run(handlers, function()
  if has_lease then
    renew()
    if not had_backlog then free_lapsed_places() end -- or old leases would pile up
  end
  local full_in = state.at - now + math.max(0, state.spent + burst - state.earned) / rate
  save(state)
  expire(STATE, full_in + IDLE_LIFE)
  if has_gaps then expire(CLAIMS, full_in + IDLE_LIFE) end
  if has_lease or term ~= settings.term then
    expire(PLACES, full_in + IDLE_LIFE)
    expire(LEASES, full_in + IDLE_LIFE)
  end
  local gap_start, gap_stop = find_gap(LONG_GAP * rate)
  return {
    state.born, term, state.earned, state.spent, state.quota, state.per,
    gap_start or 0, gap_stop or 0, state.last_mark > state.earned and 1 or 0,
    is_freeing and 1 or 0,
    state.at - now, math.max(0, state.refusing_until - now), math.max(0, state.hinted_until - now),
  }
end)
