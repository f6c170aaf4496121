//! Accepts channels, and holds each until its caller has sent a request.

use crate::channel::Channel;
use crate::network::Network;
use std::collections::VecDeque;
use std::time::Duration;
use weft_core::fabric::{Address, Fabric};
use weft_core::{AcceptQueue, DeviceId, Result, error};
use weft_tcp::Tcp;

/// With more callers than this waiting, the oldest is dropped. A real peer dials again.
const MAX_CALLERS: usize = 512;
/// How long a caller may take to send its request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// One call takes this many from each interface, so that a flood cannot displace a caller unread.
const ACCEPT_BATCH: usize = 64;

/// Listens on one or more interfaces. Times are on any one monotonic clock of the owner's.
pub struct Listener<F: Fabric = Tcp> {
    listeners: Vec<F::Listener>,
    callers: AcceptQueue<Channel<F>, Duration>,
    /// Callers whose requests have been read. It is refilled from `callers` only when it is empty.
    requests: VecDeque<(Channel<F>, Vec<u8>)>,
}

impl<F: Fabric> Listener<F> {
    /// Listens on those of `interfaces` that allow it, and returns their addresses in that order.
    /// If none does, this fails as the first did.
    pub fn open(network: &Network<F>, interfaces: &[DeviceId]) -> Result<(Self, Vec<Address>)> {
        let (mut listeners, mut addresses) = (Vec::new(), Vec::new());
        let mut first_failure = None;
        for &interface in interfaces {
            match network.fabric.listen(interface) {
                Ok((listener, address)) => {
                    listeners.push(listener);
                    addresses.push(address);
                }
                Err(cause) => _ = first_failure.get_or_insert(cause),
            }
        }
        if listeners.is_empty() {
            return Err(first_failure.unwrap_or_else(|| error!(Internal, "no interface was given")));
        }
        let callers = AcceptQueue::new(MAX_CALLERS, REQUEST_TIMEOUT);
        Ok((Self { listeners, callers, requests: VecDeque::new() }, addresses))
    }

    /// Queues the callers that have connected.
    pub fn accept(&mut self, network: &Network<F>, now: Duration) -> Result<()> {
        for listener in &mut self.listeners {
            for _ in 0..ACCEPT_BATCH {
                let Some(link) = network.fabric.poll_accept(listener)? else { break };
                self.callers.push(Channel(link), now);
            }
        }
        Ok(())
    }

    /// Takes a queued caller that has sent its first message, with that message.
    pub fn next_request(&mut self, now: Duration) -> Option<(Channel<F>, Vec<u8>)> {
        if self.requests.is_empty() {
            self.callers.advance_each(|mut caller| match caller.receive_first() {
                Ok(None) => Some(caller),
                Ok(Some(request)) => {
                    self.requests.push_back((caller, request));
                    None
                }
                Err(_) => None,
            });
            // Only after reading: if this process was stopped, an overdue caller was not late.
            self.callers.expire(now);
        }
        self.requests.pop_front()
    }
}
