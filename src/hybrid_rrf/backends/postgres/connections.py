"""Run blocking work in one transaction on a user's engine, so that its hooks and role apply."""

import asyncio
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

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


def on_async(engine: Any, maker: Any = None, host: Any = None) -> Transact:
    """A pooled connection works only on the loop that opened it: the host's, or the caller's."""
    engine, loops = engine.sync_engine, list[asyncio.AbstractEventLoop]()
    sessions = (lambda: maker().sync_session) if maker else partial(Session, engine)
    after_fork(engine, _leave_pool)

    async def pooled(work: Work) -> Any:
        if loops and loops[0].is_closed():  # as after each asyncio.run
            _leave_pool(engine)
        loops[:] = [asyncio.get_running_loop()]
        return await greenlet_spawn(_transact, sessions, work)

    def transact(work: Work) -> Any:
        if host and host._thread:  # which a forked child lacks
            loop = host._loop if host._thread.is_alive() else own_loop()
            return asyncio.run_coroutine_threadsafe(pooled(work), loop).result()
        if called_from_async():
            return (host._run_as_sync if host and host._loop else wait_for)(pooled(work))
        return wait_for(greenlet_spawn(_transact_apart, engine, sessions(), work))

    return transact


def _transact(sessions: Callable[[], Session], work: Work) -> Any:
    with sessions() as session:
        engine: Any = session.get_bind().engine
        levels = (
            engine.dialect._on_connect_isolation_level,
            *engine.get_execution_options().values(),
        )
        if "AUTOCOMMIT" in levels:  # our settings last for one transaction, so we need one
            session.connection(execution_options={"isolation_level": "READ COMMITTED"})
        return work(session)


def _transact_apart(engine: Any, session: Session, work: Work) -> Any:
    """On a connection of its own, since a sync call may be blocking the loop of the user's pool."""
    session.bind = apart = copy.copy(engine)
    apart.pool = engine.pool.recreate()
    try:
        return _transact(lambda: session, work)
    finally:
        apart.pool.dispose()


def _leave_pool(engine: Any) -> None:
    _inherited_pools.append(engine.pool)
    engine.dispose(close=False)
