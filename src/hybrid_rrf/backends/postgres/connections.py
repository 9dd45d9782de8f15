"""Run blocking work in one transaction on a user's engine, so that its hooks and role apply."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session
from sqlalchemy.util import greenlet_spawn

from hybrid_rrf.core.concurrency import called_from_async, own_loop, wait_for
from hybrid_rrf.utils.introspection import after_fork

Work = Callable[[Session], Any]
Transact = Callable[[Work], Any]
# These are kept for good, since asyncpg hangs up on a connection that is collected.
_inherited_pools: list[Any] = []


def on_sync(sessions: Any) -> Transact:
    """On a store's own maker of sessions."""
    after_fork(getattr(sessions, "session_factory", sessions).kw["bind"], _leave_pool)
    return partial(_transact, sessions)


def on_async(engine: Any, host: Any = None) -> Transact:
    """A pooled connection works only on the loop that opened it: the host's, or the caller's."""
    engine = engine.sync_engine
    after_fork(engine, _leave_pool)

    def transact(work: Work) -> Any:
        pooled = partial(greenlet_spawn, _transact, partial(Session, engine), work)
        if host and host._thread:  # which a forked child lacks
            loop = host._loop if host._thread.is_alive() else own_loop()
            return asyncio.run_coroutine_threadsafe(pooled(), loop).result()
        if called_from_async():
            return host._run_as_sync(pooled()) if host and host._loop else wait_for(pooled())
        return wait_for(greenlet_spawn(_transact_apart, engine, work))

    return transact


def on_either(sessions: Any, async_engine: Any) -> Transact:
    """The sync engine is quicker, so it serves async callers too unless the role may differ."""
    sync, async_ = on_sync(sessions), on_async(async_engine)
    one, other = sessions.kw["bind"], async_engine.sync_engine

    def transact(work: Work) -> Any:
        has_hooks = any(e._has_events or e.pool.dispatch.checkout for e in (one, other))
        may_differ = has_hooks or one.url.username != other.url.username
        return (async_ if may_differ and called_from_async() else sync)(work)

    return transact


def _transact(sessions: Callable[[], Session], work: Work) -> Any:
    with sessions() as session:
        return work(session)


def _transact_apart(engine: Any, work: Work) -> Any:
    """On a connection of its own, since a sync call may be blocking the loop of the user's pool."""
    pool = engine.pool.recreate()
    try:
        with sa.Connection(engine, pool.connect()) as connection:
            return _transact(partial(Session, connection), work)
    finally:
        pool.dispose()


def _leave_pool(engine: Any) -> None:
    _inherited_pools.append(engine.pool)
    engine.dispose(close=False)
