//! The one thread that works while the caller makes no call: it answers greetings, redials, sends
//! late acknowledgements, finishes closes and publishes the counters. It runs only while there is
//! something to serve.

use crate::connection::{Opened, Receiving, Role, Sending, Tended};
use crate::host::{Host, Topic};
use crate::status::ConnectionStatus;
use crate::switchboard::Switchboard;
use crate::wire::Secret;
use crate::wire::handle::Invitation;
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
/// How long the last user waits for peers to acknowledge its closes.
const SETTLE_DEADLINE: Duration = Duration::from_secs(1);

struct Desk<F: Fabric> {
    connections: Vec<Arc<dyn Tended>>,
    switchboard: Switchboard<F>,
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
        let desk = Desk { connections: Vec::new(), switchboard, thread: None, running: false };
        Self { desk: desk.into(), host: Arc::new(host) }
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
        let mut desk = lock(&self.desk);
        if let Some(end) = desk.switchboard.claim(token)? {
            return Ok(Some(end));
        }
        // The service thread warns of the other devices, without which this connection can open.
        let chosen = desk.switchboard.chosen(token);
        desk.answer_calls(&self.host, |device| Some(device) == chosen)?;
        desk.switchboard.claim(token)
    }

    pub fn revoke(&self, token: Secret) {
        let unclaimed = lock(&self.desk).switchboard.revoke(token);
        drop(unclaimed);
    }

    /// Begins a connection.
    pub fn call(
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

    pub fn status(&self) -> Vec<ConnectionStatus> {
        let connections = lock(&self.desk).connections.clone();
        connections.iter().map(|connection| connection.status()).collect()
    }

    /// Gives closed connections a moment to finish, and joins the thread if nothing else is left.
    pub fn settle(&self) {
        let deadline = self.host.now() + SETTLE_DEADLINE;
        while self.host.now() < deadline {
            let mut desk = lock(&self.desk);
            if !desk.running {
                let finished = desk.thread.take();
                drop(desk);
                // A panic there was caught and logged.
                finished.map(JoinHandle::join);
                return;
            }
            if !desk.is_idle() && !desk.connections.iter().any(|end| end.is_closed()) {
                return;
            }
            drop(desk);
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
