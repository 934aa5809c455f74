-- The shared part of a breaker. Each member counts its own calls, and decides when to open.
-- `period` changes at every opening and closing, and is 0 before the first. A decision that was
-- made in an earlier period is ignored. `reopens_at` is CLOSED, FORCED or a time, after which the
-- breaker is half-open. CLAIMS holds the probes' leases, scored by expiry.

local CLOSED, FORCED = 0, -1
local IDLE_LIFE = 86400

local state = load() or {
  period = 0, reopens_at = CLOSED, closed_at = 0, rung = 0, open_for = 0, successes = 0,
}
local changed = false

redis.call('ZREMRANGEBYSCORE', CLAIMS, '-inf', exact(now))
if settings.known then
  for _, name in ipairs(orphans(settings.known)) do redis.call('ZREM', CLAIMS, name) end
end

local function begin_period(reopens_at)
  -- A time, so that it is new even after the store has lost its keys.
  state.period = math.max(state.period + 1, math.floor(now * 1000))
  state.reopens_at, state.successes, changed = reopens_at, 0, true
  redis.call('DEL', CLAIMS)
end

local handlers = {}

function handlers.look() end

function handlers.open(period, seconds, rung, open_for)
  if period == state.period or state.period == 0 then
    begin_period(now + seconds)
    state.rung, state.open_for = rung, open_for
  end
end

function handlers.force_open()
  begin_period(FORCED)
end

function handlers.reset()
  begin_period(CLOSED)
  state.closed_at = 0
end

function handlers.probe(number)
  local is_due = state.reopens_at > 0 and state.reopens_at <= now
  if is_due and redis.call('ZCARD', CLAIMS) < settings.probes then
    redis.call('ZADD', CLAIMS, exact(now + settings.probe_timeout), lease_name(number))
    return { state.period }
  end
end

function handlers.end_probe(number, period, succeeded)
  redis.call('ZREM', CLAIMS, lease_name(number))
  if succeeded and period == state.period then
    state.successes, changed = state.successes + 1, true
    if state.successes >= settings.successes then
      begin_period(CLOSED)
      state.closed_at = now
    end
  end
end

return run(handlers, function()
  if changed then save(state) end
  local life = math.max(0, state.reopens_at - now) + IDLE_LIFE
  expire(STATE, life)
  expire(CLAIMS, life)
  local open_in = state.reopens_at == FORCED and FORCED or math.max(0, state.reopens_at - now)
  return {
    state.period, state.reopens_at == CLOSED and 0 or 1, open_in, now - state.closed_at,
    state.rung, state.open_for, redis.call('ZCARD', CLAIMS),
  }
end)
