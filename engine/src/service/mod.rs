//! What an engine does while the job makes no call, and the set-up of connections, which shares
//! its state.

mod abridging;
mod schedule;
mod setup;
mod thread;

use crate::acceptor::Acceptor;
use crate::clock::{Clock, FAST_TICK, LONG_WAIT};
use crate::exit::{Exiting, lock_at_exit};
use crate::host::Host;
use crate::peer::Accepted;
use crate::poller::Poller;
use crate::serviced::Serviced;
use crate::status::ConnectionStatus;
use crate::tokens::Tokens;
use schedule::Schedule;
use setup::Setups;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use weft_core::fabric::Fabric;
use weft_core::{DeviceId, Result, lock};

struct ServiceState<F: Fabric> {
    schedule: Schedule,
    acceptor: Acceptor<F>,
    setups: Setups<F>,
    /// The thread, and whether it is still serving.
    thread: Option<JoinHandle<()>>,
    is_running: bool,
}

pub struct Service<F: Fabric> {
    // Only the lock of a peer that nobody else has yet is taken under this one.
    state: Mutex<ServiceState<F>>,
    tokens: Arc<Tokens<Accepted<F>>>,
    pub host: Arc<Host<F>>,
}

impl<F: Fabric> ServiceState<F> {
    fn answer_calls(
        &mut self,
        host: &Arc<Host<F>>,
        matters: impl Fn(DeviceId) -> bool,
    ) -> Result<()> {
        self.acceptor.poll(host, matters, |peer| {
            let key = peer.key();
            self.schedule.insert(peer);
            host.wakeups.wake(key);
        })
    }
}

impl<F: Fabric> Service<F> {
    pub fn new(host: Host<F>) -> Self {
        let tokens = Arc::new(Tokens::new());
        let state = ServiceState {
            schedule: Schedule::default(),
            acceptor: Acceptor::new(host.fabric.devices().len(), Arc::clone(&tokens)),
            setups: Setups::new(),
            thread: None,
            is_running: false,
        };
        Self { state: state.into(), tokens, host: Arc::new(host) }
    }

    /// In a forked child, makes sure that this is never dropped, since its devices and links are
    /// the parent's. Returns whether this is one.
    pub fn keep_if_inherited(self: &Arc<Self>) -> bool {
        let is_inherited = !self.host.process.is_current();
        if is_inherited {
            std::mem::forget(Arc::clone(self));
        }
        is_inherited
    }

    pub fn status(&self) -> Vec<ConnectionStatus> {
        let peers = lock(&self.state).schedule.all();
        peers.iter().flat_map(|peer| peer.status()).collect()
    }

    fn is_idle(&self, state: &ServiceState<F>) -> bool {
        state.schedule.is_empty() && self.tokens.is_empty()
    }

    /// Starts the thread if it is not running.
    fn start(self: &Arc<Self>, state: &mut ServiceState<F>) -> Result<()> {
        if !state.is_running && matches!(self.host.clock, Clock::Real(_)) {
            let (service, poller) = (Arc::clone(self), Arc::new(Poller::new()?));
            let threads_poller = Arc::clone(&poller);
            let thread = weft_core::spawn("weft-service", move || service.run(threads_poller))?;
            self.host.wakeups.set_poller(Some(poller));
            state.thread = Some(thread);
            state.is_running = true;
        }
        self.host.wakeups.request_fast_poll(self.host.now());
        Ok(())
    }

    /// Waits until closed connections have delivered what they owe, and joins the thread if nothing
    /// else is left.
    ///
    /// The wait is long enough for a failover and no longer, since an abort after a host has died
    /// comes here too. What is still owed then has been warned of, and holds back the exit instead.
    pub fn settle(&self) {
        self.abandon(|_| true);
        let start = self.host.now();
        loop {
            let is_last_try = self.host.now() > start + LONG_WAIT;
            let mut state = lock(&self.state);
            if !state.is_running {
                let finished = state.thread.take();
                drop(state);
                // A panic there was caught and logged.
                finished.map(JoinHandle::join);
                return;
            }
            let (is_idle, peers) = (self.is_idle(&state), state.schedule.all());
            drop(state);
            let closing = peers.into_iter().filter(|peer| peer.finish_closing()).count();
            if is_last_try || (!is_idle && closing == 0) {
                return;
            }
            self.host.wakeups.notify();
            std::thread::sleep(FAST_TICK);
        }
    }
}

impl<F: Fabric> Exiting for Service<F> {
    fn peers(&self) -> Vec<Arc<dyn Serviced>> {
        // With no thread, as in a simulation, nothing would deliver.
        let state = lock_at_exit(|| self.state.try_lock().ok()).filter(|state| state.is_running);
        state.map_or_else(Vec::new, |state| state.schedule.all())
    }
}
