//! An end behind its lock, as the caller and the service thread see it.

use super::deferring::DeferringLock;
use super::leaving::{Leaving, Step};
use super::meter::Meter;
use super::{End, Mailbox, Receiving, Role, Sending};
use crate::exit::lock_at_exit;
use crate::host::Host;
use crate::registry::Lease;
use crate::status::{ConnectionStatus, RailStatus, RailView};
use crate::wire::record::Record;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, TryLockError};
use weft_core::Process;
use weft_core::fabric::Fabric;
use weft_core::transport::{Buffer, Connection, MAX_GROUP, Receiver, Region, Request, Sender};
use weft_core::{DeviceId, Memory, Result, error, lock};

pub struct Cell<E: End> {
    end: DeferringLock<E>,
    // These two are locked only under `end`, so never contended.
    meter: Mutex<Meter>,
    /// Set by the close, or else by the process's exit.
    leaving: Mutex<Option<Leaving>>,
    pub mailbox: Arc<Mailbox<E::Fabric>>,
}

impl<E: End> Cell<E> {
    #[inline]
    pub fn with<T>(&self, call: impl FnOnce(&mut E) -> T) -> T {
        call(&mut self.end.lock(|end| self.tend(end)))
    }

    /// Does at set-up what would otherwise allocate during the first messages.
    pub fn open_account(&self) {
        let end = &mut *lock(&self.end.mutex);
        lock(&self.meter).open_account(end);
    }

    #[cold]
    fn tend(&self, end: &mut E) {
        end.life().poll_closing_links();
        let now = end.life().host.now();
        if self.mailbox.is_open() {
            end.life().update_urgency(now);
            end.tick(now);
            if end.is_at_rest() {
                end.life().settle();
            }
            let activity = end.activity();
            end.life().sample(activity, now);
            if end.life().is_closing() {
                self.must_stay(end);
            }
        }
        lock(&self.meter).update(end, now);
    }

    fn begin_leaving(&self, end: &mut E) {
        *lock(&self.leaving) = Some(Leaving::new(end.life().host.now()));
        end.begin_leaving();
    }

    /// Whether the process must stay for the peer's sake. Fails an end whose time is up.
    fn must_stay(&self, end: &mut E) -> bool {
        let mut leaving = lock(&self.leaving);
        let Some(leaving) = leaving.as_mut().filter(|_| self.mailbox.is_open()) else {
            return false;
        };
        let (debt, now) = (end.debt(), end.life().host.now());
        match leaving.step(debt, end.life(), now) {
            Step::Wait => return true,
            Step::Leave => {}
            Step::GiveUp(error) => end.fail(error),
        }
        false
    }
}

/// A connection of either role, for the service thread.
pub trait Tended: Send + Sync {
    fn visit(&self);
    fn is_unsettled(&self) -> bool;
    fn is_closed(&self) -> bool;
    fn is_finished(&self) -> bool;
    /// Ends a closed connection without the peer's answer, unless the peer would lose by that.
    fn finish_early(&self);
    /// The process is exiting. Returns [`holds_exit`](Self::holds_exit).
    fn begin_exit(&self) -> bool;
    /// Whether the exit must wait for this connection.
    fn holds_exit(&self) -> bool;
    /// If it is finished, enters its last counts in the ledger and says so.
    fn retire(&self) -> bool;
    fn status(&self) -> ConnectionStatus;
}

impl<E: End> Tended for Cell<E> {
    fn visit(&self) {
        let bug = || error!(Internal, "a panic ended this connection; please report this bug");
        match self.end.try_lock_or_defer() {
            Ok(mut end) => {
                if catch_unwind(AssertUnwindSafe(|| self.tend(&mut end))).is_err() {
                    end.fail(bug());
                }
            }
            Err(TryLockError::WouldBlock) => {}
            Err(TryLockError::Poisoned(end)) => end.into_inner().fail(bug()),
        }
    }

    fn is_unsettled(&self) -> bool {
        self.mailbox.flags.wants_visits()
    }

    fn is_closed(&self) -> bool {
        self.mailbox.flags.is_closed()
    }

    fn is_finished(&self) -> bool {
        self.mailbox.flags.is_finished()
    }

    fn finish_early(&self) {
        let end = &mut *lock(&self.end.mutex);
        if !self.must_stay(end) {
            end.fail(error!(Usage, "the connection is closed"));
        }
    }

    fn begin_exit(&self) -> bool {
        let Some(mut end) = lock_at_exit(&self.end.mutex) else { return false };
        if !end.life().is_closing() {
            self.begin_leaving(&mut end);
        }
        end.life().unsettle();
        self.must_stay(&mut end)
    }

    fn holds_exit(&self) -> bool {
        lock_at_exit(&self.end.mutex).is_some_and(|mut end| self.must_stay(&mut end))
    }

    fn retire(&self) -> bool {
        let finished = self.is_finished();
        if finished {
            // Its owner has dropped it, so nobody spins on this lock.
            let end = &mut *lock(&self.end.mutex);
            lock(&self.meter).close(end);
        }
        finished
    }

    fn status(&self) -> ConnectionStatus {
        let mut end = lock(&self.end.mutex);
        let host = Arc::clone(&end.life().host);
        let status = |rail: RailView<'_, _>| RailStatus {
            device: host.device_name(rail.device).into(),
            up: rail.link.is_some(),
            counters: rail.totals(),
        };
        let (rails, unfinished) = (end.rails().map(status).collect(), end.unfinished());
        let life = end.life();
        ConnectionStatus {
            sends: life.role == Role::Sender,
            peer: life.peer_name.clone(),
            peer_address: life.peer_address.clone(),
            counters: life.counters,
            rails,
            pending: unfinished.requests,
            pending_bytes: unfinished.bytes,
            stalled_for: life.stalled_for(),
            failure: life.failure.as_ref().map(ToString::to_string),
        }
    }
}

type Leases<F> = Vec<Box<Lease<<F as Fabric>::Key>>>;

/// The caller's end of a connection. Dropping it closes the connection, which the service thread
/// then sees through.
pub struct Opened<E: End> {
    cell: Arc<Cell<E>>,
    /// Boxed, because their addresses are the caller's regions.
    leases: Mutex<Leases<E::Fabric>>,
    /// The devices that share the load. Memory is registered with them up front.
    devices: Vec<DeviceId>,
    host: Arc<Host<E::Fabric>>,
    /// The host's, kept where every call can reach it in one step.
    process: Process,
}

impl<E: End> Opened<E> {
    pub(super) fn new(mut end: E) -> Self {
        let life = end.life();
        let (host, mailbox) = (Arc::clone(&life.host), Arc::clone(&life.mailbox));
        let devices = life.candidates.iter().filter(|c| c.near).map(|c| c.device).collect();
        let cell = Arc::new(Cell {
            end: DeferringLock::new(end),
            meter: Mutex::default(),
            leaving: Mutex::default(),
            mailbox,
        });
        cell.open_account();
        Self { cell, leases: Mutex::default(), devices, process: host.process, host }
    }

    #[inline(always)]
    fn with<T>(&self, call: impl FnOnce(&mut E) -> Result<T>) -> Result<T> {
        self.process.check()?;
        self.cell.with(call)
    }

    pub fn cell(&self) -> &Cell<E> {
        &self.cell
    }

    pub fn tended(&self) -> Arc<dyn Tended> {
        Arc::clone(&self.cell) as _
    }
}

impl<E: End> Connection for Opened<E> {
    unsafe fn register(&self, memory: Memory<'_>) -> Result<Region> {
        self.process.check()?;
        // SAFETY: the caller keeps the memory mapped until the lease is released.
        let lease = unsafe { self.host.registry.lease(&self.host.fabric, &self.devices, memory) }?;
        let region = lease.region();
        lock(&self.leases).push(lease);
        Ok(region)
    }

    unsafe fn deregister(&self, region: Region) -> Result<()> {
        if !self.process.is_current() {
            // Nothing touches a child's copy of the memory.
            return Ok(());
        }
        let mut leases = lock(&self.leases);
        let position = leases.iter().rposition(|lease| lease.region() == region);
        let position =
            position.ok_or_else(|| error!(Argument, "this connection has no such registration"))?;
        let mut end = lock(&self.cell.end.mutex);
        if end.loans().any(|loan| leases[position].backs(loan)) {
            end.last_word(Record::Bye);
            end.fail(error!(Usage, "memory was deregistered with requests pending on it"));
        }
        end.life().await_closing_links();
        drop(end);
        self.host.registry.release(&self.host.fabric, *leases.swap_remove(position));
        Ok(())
    }

    fn test(&self, request: Request, sizes: &mut [usize; MAX_GROUP]) -> Result<Option<usize>> {
        self.with(|end| end.test(request, sizes))
    }
}

impl<F: Fabric> Sender for Opened<Sending<F>> {
    unsafe fn send(&self, buffer: &Buffer) -> Result<Option<Request>> {
        // SAFETY: the caller's promise, and `deregister` and `drop` end the loan before its lease.
        self.with(|end| unsafe { end.send(buffer) })
    }
}

impl<F: Fabric> Receiver for Opened<Receiving<F>> {
    unsafe fn receive(&self, group: &[Buffer]) -> Result<Option<Request>> {
        // SAFETY: as in `send`.
        self.with(|end| unsafe { end.receive(group) })
    }

    unsafe fn flush(&self, group: &[Buffer]) -> Result<Option<Request>> {
        // SAFETY: as in `send`.
        self.with(|end| unsafe { end.flush(group) })
    }
}

impl<E: End> Drop for Opened<E> {
    fn drop(&mut self) {
        if !self.process.is_current() {
            // Its links and registrations are the parent's, so a child never drops them.
            let leases = self.leases.get_mut().unwrap_or_else(|held| held.into_inner());
            return std::mem::forget((Arc::clone(&self.cell), std::mem::take(leases)));
        }
        let mut end = lock(&self.cell.end.mutex);
        let abandons_requests = end.loans().next().is_some();
        if abandons_requests || !end.life().is_established || self.cell.end.mutex.is_poisoned() {
            end.last_word(Record::Bye);
            end.fail(error!(Usage, "the connection is closed"));
        }
        end.life().await_closing_links();
        self.cell.begin_leaving(&mut end);
        end.life().begin_closing();
        self.cell.tend(&mut end);
        drop(end);
        // Latest first, so that a part goes before its whole and needs no key of its own.
        for lease in lock(&self.leases).drain(..).rev() {
            self.host.registry.release(&self.host.fabric, *lease);
        }
    }
}
