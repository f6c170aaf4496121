//! The one thread that works while the caller makes no call: it answers greetings, redials, sends
//! late acknowledgements, finishes closes and publishes the counters. It runs only while there is
//! something to serve.

use crate::connection::{LONG_WAIT, Opened, Receiving, Role, Sending, Tended};
use crate::exit::{Exiting, lock_at_exit};
use crate::host::{Host, Topic};
use crate::status::ConnectionStatus;
use crate::switchboard::Switchboard;
use crate::wire::Secret;
use crate::wire::handle::Invitation;
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use weft_core::fabric::Fabric;
use weft_core::{DeviceId, Qos, Result, lock, random_bytes, warn};

/// Every connection is visited this often.
pub const TICK: Duration = Duration::from_millis(100);
/// A connection that is opening, recovering or closing is visited this often.
const HURRIED_TICK: Duration = Duration::from_millis(2);
/// NCCL asks about a set-up without pause until it ends, and before 2.28 never says that it has
/// given one up. One that goes unasked for this many timeouts is taken to be abandoned.
const ABANDONED_AFTER: u32 = 10;

/// A connect that has not finished.
struct Connecting<F: Fabric> {
    end: Opened<Sending<F>>,
    asked_at: Ticks,
}

/// Time counted in the service's rounds, which stands still while the process is stopped.
type Ticks = u64;

struct Desk<F: Fabric> {
    connections: Vec<Arc<dyn Tended>>,
    switchboard: Switchboard<F>,
    /// By the listener's token.
    connecting: HashMap<Secret, Connecting<F>>,
    /// When each invitation whose accept has begun was last asked about.
    accepting: HashMap<Secret, Ticks>,
    ticks: Ticks,
    /// The thread, and whether it is still serving.
    thread: Option<JoinHandle<()>>,
    running: bool,
}

pub struct Service<F: Fabric> {
    // A connection's lock may be taken under this one, never the other way round.
    desk: Mutex<Desk<F>>,
    pub host: Arc<Host<F>>,
}

fn secret() -> Result<Secret> {
    random_bytes().map(Secret::from_le_bytes)
}

impl<F: Fabric> Desk<F> {
    fn answer_calls(
        &mut self,
        host: &Arc<Host<F>>,
        matters: impl Fn(DeviceId) -> bool,
    ) -> Result<()> {
        self.switchboard.poll(host, matters, |end| self.connections.push(end.tended()))
    }

    fn is_idle(&self) -> bool {
        self.connections.is_empty() && !self.switchboard.has_invitations()
    }
}

impl<F: Fabric> Service<F> {
    pub fn new(host: Host<F>) -> Self {
        let switchboard = Switchboard::new(host.fabric.devices().len());
        let desk = Desk {
            connections: Vec::new(),
            switchboard,
            connecting: HashMap::new(),
            accepting: HashMap::new(),
            ticks: 0,
            thread: None,
            running: false,
        };
        Self { desk: desk.into(), host: Arc::new(host) }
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

    pub fn invite(self: &Arc<Self>, chosen: &[DeviceId]) -> Result<Invitation> {
        let mut desk = lock(&self.desk);
        self.start(&mut desk)?;
        let (token, seat) = (secret()?, desk.switchboard.seat(&self.host, chosen)?);
        let doors = seat.introduction.doors.clone();
        desk.switchboard.invite(token, seat);
        Ok(Invitation { token, doors })
    }

    pub fn accept(&self, token: Secret) -> Result<Option<Opened<Receiving<F>>>> {
        let desk = &mut *lock(&self.desk);
        desk.accepting.insert(token, desk.ticks);
        if let Some(end) = desk.switchboard.claim(token)? {
            return Ok(Some(end));
        }
        // The service thread warns of the other devices, without which this connection can open.
        let chosen = desk.switchboard.chosen(token);
        desk.answer_calls(&self.host, |device| Some(device) == chosen)?;
        desk.switchboard.claim(token)
    }

    pub fn revoke(&self, token: Secret) {
        let mut desk = lock(&self.desk);
        desk.accepting.remove(&token);
        let unclaimed = desk.switchboard.revoke(token);
        drop(desk);
        drop(unclaimed);
    }

    /// Begins or advances a connection, and returns it once the receiver has answered.
    pub fn connect(
        self: &Arc<Self>,
        chosen: &[DeviceId],
        invitation: Invitation,
        qos: Qos,
    ) -> Result<Option<Opened<Sending<F>>>> {
        let token = invitation.token;
        let begun = lock(&self.desk).connecting.remove(&token);
        let end = match begun {
            Some(Connecting { end, .. }) => end,
            None => self.call(chosen, invitation, qos)?,
        };
        if end.cell().with(Sending::poll_open)? {
            end.cell().open_account();
            return Ok(Some(end));
        }
        let desk = &mut *lock(&self.desk);
        desk.connecting.insert(token, Connecting { end, asked_at: desk.ticks });
        Ok(None)
    }

    fn call(
        self: &Arc<Self>,
        chosen: &[DeviceId],
        invitation: Invitation,
        qos: Qos,
    ) -> Result<Opened<Sending<F>>> {
        let mut desk = lock(&self.desk);
        self.start(&mut desk)?;
        let (id, seat) = (secret()?, desk.switchboard.seat(&self.host, chosen)?);
        let end = Sending::open(&self.host, seat, id, invitation, qos)?;
        desk.switchboard.enrol(id, Role::Sender, &end.cell().mailbox);
        desk.connections.push(end.tended());
        Ok(end)
    }

    /// Gives up the unfinished connects whose tokens are `unwanted`.
    pub fn abandon(&self, unwanted: impl Fn(Secret) -> bool) {
        let abandoned: Vec<_> =
            lock(&self.desk).connecting.extract_if(|&token, _| unwanted(token)).collect();
        drop(abandoned);
    }

    /// Counts a tick, and ends the set-ups that nobody has asked about for a long time.
    fn reap_abandoned(&self) {
        let patience = self.host.settings.timeout.saturating_mul(ABANDONED_AFTER);
        let mut desk = lock(&self.desk);
        desk.ticks += 1;
        let oldest = desk.ticks.saturating_sub(patience.div_duration_f64(TICK) as Ticks);
        let connects: Vec<_> = desk.connecting.extract_if(|_, it| it.asked_at < oldest).collect();
        let tokens: Vec<_> = desk.accepting.extract_if(|_, &mut at| at < oldest).collect();
        drop(desk);
        drop(connects);
        tokens.into_iter().for_each(|(token, _)| self.revoke(token));
    }

    pub fn status(&self) -> Vec<ConnectionStatus> {
        let connections = lock(&self.desk).connections.clone();
        connections.iter().map(|connection| connection.status()).collect()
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
            let mut desk = lock(&self.desk);
            if !desk.running {
                let finished = desk.thread.take();
                drop(desk);
                // A panic there was caught and logged.
                finished.map(JoinHandle::join);
                return;
            }
            let closed: Vec<_> =
                desk.connections.iter().filter(|end| end.is_closed()).cloned().collect();
            if !desk.is_idle() && closed.is_empty() {
                return;
            }
            drop(desk);
            closed.iter().for_each(|end| end.finish_early());
            if is_last_try {
                return;
            }
            self.host.hurry();
            thread::sleep(HURRIED_TICK);
        }
    }

    fn start(self: &Arc<Self>, desk: &mut Desk<F>) -> Result<()> {
        if !desk.running && self.host.simulation.clock.is_none() {
            let service = Arc::clone(self);
            let thread = weft_core::spawn("weft-service", move || service.run())?;
            *lock(&self.host.service_thread) = Some(thread.thread().clone());
            (desk.thread, desk.running) = (Some(thread), true);
        }
        self.host.hurry();
        Ok(())
    }

    fn run(&self) {
        let (mut visiting, mut next_tick) = (Vec::new(), Duration::ZERO);
        let mut next_snapshot = Duration::ZERO;
        loop {
            let now = self.host.now();
            let everyone = now >= next_tick;
            if everyone {
                next_tick = now + TICK;
            }
            if catch_unwind(AssertUnwindSafe(|| self.round(&mut visiting, everyone))).is_err() {
                visiting.clear();
                if self.host.may_warn(Topic::Trouble) {
                    warn!("the service thread caught a panic; please report this bug");
                }
            }
            if everyone && now >= next_snapshot {
                next_snapshot = now + weft_metrics::INTERVAL;
                self.host.ledger.publish();
            }
            let mut desk = lock(&self.desk);
            if desk.is_idle() {
                self.host.ledger.publish();
                desk.switchboard.hang_up();
                desk.running = false;
                return;
            }
            drop(desk);
            let until_tick = next_tick.saturating_sub(self.host.now());
            thread::park_timeout(if self.host.is_hurried() { HURRIED_TICK } else { until_tick });
        }
    }

    /// Visits the unsettled connections, or `everyone`. `visiting` is empty scratch space.
    pub fn round(&self, visiting: &mut Vec<Arc<dyn Tended>>, everyone: bool) {
        if everyone {
            self.reap_abandoned();
        }
        let mut desk = lock(&self.desk);
        if let Err(error) = desk.answer_calls(&self.host, |_| true)
            && self.host.may_warn(Topic::Trouble)
        {
            warn!("{error}");
        }
        visiting
            .extend(desk.connections.iter().filter(|end| everyone || end.is_unsettled()).cloned());
        drop(desk);
        visiting.iter().for_each(|end| end.visit());
        if visiting.drain(..).any(|end| end.is_finished()) {
            let mut desk = lock(&self.desk);
            desk.connections.retain(|end| !end.retire());
            desk.switchboard.forget_closed();
        }
    }
}

impl<F: Fabric> Exiting for Service<F> {
    fn connections(&self) -> Vec<Arc<dyn Tended>> {
        // With no thread, as in a simulation, nothing would deliver.
        let desk = lock_at_exit(&self.desk).filter(|desk| desk.running);
        desk.map_or_else(Vec::new, |desk| desk.connections.clone())
    }
}
