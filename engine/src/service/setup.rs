//! `listen`, `accept` and `connect`. A new connection joins the peer that there is, or makes one.

use super::Service;
use super::abridging::addresses_for_handle;
use crate::clock::{FAST_POLL, TICK};
use crate::connection::ConnectionEnd;
use crate::ids::{EndpointsId, PeerId, Token};
use crate::peer::{Opening, Receiving, Sending, Shared};
use crate::serviced::Serviced;
use crate::wire::handle::HandleInfo;
use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;
use weft_core::fabric::Fabric;
use weft_core::{DeviceId, Qos, Result, lock, random_bytes};

/// NCCL asks about a set-up without pause until it ends, and before 2.28 never says that it has
/// given one up. One that goes unasked for this many timeouts is taken to be abandoned.
const ABANDONED_AFTER: u32 = 10;

/// Time counted in the service's ticks, which stands still while the process is stopped.
type Ticks = u64;

/// Connections that are equal in these share a peer.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct SharingKey {
    local: EndpointsId,
    remote: EndpointsId,
    traffic_class: Option<u32>,
}

/// A connect that has not finished.
struct PendingConnect<F: Fabric> {
    end: ConnectionEnd<Sending<F>>,
    began_at: Duration,
    asked_at: Ticks,
    has_warned: bool,
}

/// An accept that has not finished.
#[derive(Default)]
struct PendingAccept {
    asked_at: Ticks,
    /// When its device's listener first failed to take a caller.
    failing_since: Option<Duration>,
}

pub struct Setups<F: Fabric> {
    senders: HashMap<SharingKey, Weak<Shared<Sending<F>>>>,
    /// By the listener's token.
    connecting: HashMap<Token, PendingConnect<F>>,
    accepting: HashMap<Token, PendingAccept>,
    expects_until: Duration,
    ticks: Ticks,
}

impl<F: Fabric> Setups<F> {
    pub fn new() -> Self {
        Self {
            senders: HashMap::new(),
            connecting: HashMap::new(),
            accepting: HashMap::new(),
            expects_until: Duration::ZERO,
            ticks: 0,
        }
    }

    pub fn has_unfinished(&self) -> bool {
        !(self.connecting.is_empty() && self.accepting.is_empty())
    }

    /// Whether a listener has just been made, or asked for its connection.
    pub fn expects_connections(&self, now: Duration) -> bool {
        now < self.expects_until
    }

    pub fn forget_ended_peers(&mut self) {
        self.senders.retain(|_, peer| peer.strong_count() > 0);
    }
}

impl<F: Fabric> Service<F> {
    pub fn listen(self: &Arc<Self>, chosen: &[DeviceId]) -> Result<HandleInfo> {
        let mut state = lock(&self.state);
        self.start(&mut state)?;
        self.expect_connections(&mut state.setups);
        let endpoints = state.acceptor.listen(&self.host, chosen)?;
        let token = Token { endpoints: endpoints.id, secret: u64::from_le_bytes(random_bytes()?) };
        let addresses = addresses_for_handle(&self.host, &endpoints);
        self.tokens.issue(token, endpoints);
        Ok(HandleInfo { token, addresses })
    }

    pub fn accept(&self, token: Token) -> Result<Option<ConnectionEnd<Receiving<F>>>> {
        let state = &mut *lock(&self.state);
        let mut pending = state.setups.accepting.remove(&token).unwrap_or_default();
        if let Some(accepted) = self.tokens.take_connection(token)? {
            return Ok(Some(accepted.into()));
        }
        let now = self.host.now();
        self.expect_connections(&mut state.setups);
        // The service thread warns of the other devices, without which this connection can open.
        let chosen = self.tokens.endpoints(token).map(|endpoints| endpoints.chosen());
        let mut answered = state.answer_calls(&self.host, |device| Some(device) == chosen);
        // It may yet come over the links of a peer, and then needs no listener.
        if answered.is_err()
            && state.acceptor.has_receiving_peers()
            && now < *pending.failing_since.get_or_insert(now) + self.host.settings.timeout
        {
            answered = Ok(());
        }
        pending.asked_at = state.setups.ticks;
        state.setups.accepting.insert(token, pending);
        answered.map(|()| None)
    }

    fn expect_connections(&self, setups: &mut Setups<F>) {
        let now = self.host.now();
        self.host.wakeups.request_fast_poll(now);
        if std::mem::replace(&mut setups.expects_until, now + FAST_POLL) <= now {
            self.host.wakeups.notify();
        }
    }

    /// Ends a listener, and closes any connection that nobody took from it.
    pub fn revoke(&self, token: Token) {
        lock(&self.state).setups.accepting.remove(&token);
        drop(self.tokens.revoke(token).map(ConnectionEnd::from));
        if self.tokens.is_empty() {
            // The thread may have nothing left to serve.
            self.host.wakeups.notify();
        }
    }

    /// Begins or advances a connection, and returns it once the receiver has answered.
    pub fn connect(
        self: &Arc<Self>,
        chosen: &[DeviceId],
        handle: &HandleInfo,
        qos: Qos,
    ) -> Result<Option<ConnectionEnd<Sending<F>>>> {
        let begun = lock(&self.state).setups.connecting.remove(&handle.token);
        let mut pending = match begun {
            Some(pending) => pending,
            None => PendingConnect {
                began_at: self.host.now(),
                end: self.open_flow(chosen, handle, qos, None)?,
                asked_at: 0,
                has_warned: false,
            },
        };
        let ConnectionEnd { peer, flow, .. } = &pending.end;
        let is_overdue = self.host.now() > pending.began_at + self.host.settings.timeout;
        match peer.with(|peer| peer.poll_open(*flow)) {
            Opening::Accepted => {
                peer.prepare_stats();
                return Ok(Some(pending.end));
            }
            Opening::PeerEnded(_) if !is_overdue => {
                pending.end = self.open_flow(chosen, handle, qos, Some(peer))?;
            }
            Opening::PeerEnded(error) | Opening::Failed(error) => {
                peer.with(|it| it.report(error))?
            }
            Opening::Pending if is_overdue && !pending.has_warned => {
                pending.has_warned = true;
                peer.with(|peer| peer.warn_of_late_answer());
            }
            Opening::Pending => {}
        }
        let setups = &mut lock(&self.state).setups;
        pending.asked_at = setups.ticks;
        setups.connecting.insert(handle.token, pending);
        Ok(None)
    }

    /// Opens a flow on the peer that such connections share, unless that is `unfit`.
    fn open_flow(
        self: &Arc<Self>,
        chosen: &[DeviceId],
        handle: &HandleInfo,
        qos: Qos,
        unfit: Option<&Arc<Shared<Sending<F>>>>,
    ) -> Result<ConnectionEnd<Sending<F>>> {
        let mut state = lock(&self.state);
        self.start(&mut state)?;
        let endpoints = state.acceptor.listen(&self.host, chosen)?;
        let key = SharingKey {
            local: endpoints.id,
            remote: handle.token.endpoints,
            traffic_class: qos.traffic_class,
        };
        let shared = state.setups.senders.get(&key).and_then(Weak::upgrade);
        if let Some(peer) = shared.filter(|peer| !unfit.is_some_and(|it| Arc::ptr_eq(it, peer))) {
            drop(state);
            return match peer.with(|peer| peer.open_flow(handle.token)) {
                Some(flow) => Ok(ConnectionEnd::new(peer, flow)),
                None => self.open_flow(chosen, handle, qos, Some(&peer)),
            };
        }
        endpoints.check_transports(&self.host, &handle.addresses)?;
        let endpoints = endpoints.towards(&self.host, &handle.addresses);
        let id = PeerId(u128::from_le_bytes(random_bytes()?));
        let mut peer = Sending::new(&self.host, endpoints, id, handle, qos)?;
        let flow = peer.open_flow(handle.token).expect("a new peer has room");
        state.acceptor.add_peer(&mut peer);
        let peer = Arc::new(Shared::new(peer));
        state.setups.senders.insert(key, Arc::downgrade(&peer));
        state.schedule.insert(Arc::clone(&peer) as _);
        self.host.wakeups.wake(peer.key());
        Ok(ConnectionEnd::new(peer, flow))
    }

    /// Gives up the unfinished connects whose tokens are `unwanted`.
    pub fn abandon(&self, unwanted: impl Fn(Token) -> bool) {
        let mut state = lock(&self.state);
        let abandoned: Vec<_> =
            state.setups.connecting.extract_if(|&token, _| unwanted(token)).collect();
        drop(state);
        drop(abandoned);
    }

    /// Counts a tick, and ends the set-ups that nobody has asked about for a long time.
    pub(super) fn reap_abandoned(&self) {
        let patience = self.host.settings.timeout.saturating_mul(ABANDONED_AFTER);
        let mut state = lock(&self.state);
        let setups = &mut state.setups;
        setups.ticks += 1;
        let oldest = setups.ticks.saturating_sub(patience.div_duration_f64(TICK) as Ticks);
        let connects: Vec<_> = setups.connecting.extract_if(|_, it| it.asked_at < oldest).collect();
        let tokens: Vec<_> = setups.accepting.extract_if(|_, it| it.asked_at < oldest).collect();
        drop(state);
        drop(connects);
        tokens.into_iter().for_each(|(token, _)| self.revoke(token));
    }
}
