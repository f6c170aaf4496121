//! Opens a channel to whichever of a listener's addresses answers first.

use crate::channel::Channel;
use crate::network::Network;
use std::time::Duration;
use weft_core::fabric::{Address, Fabric, Reach};
use weft_core::{Context, DeviceId, Error, ErrorKind, Qos, Result, error};
use weft_tcp::Tcp;

/// An address that has not answered in this time is joined by the next.
const HEAD_START: Duration = Duration::from_millis(200);

/// A channel being opened. Times are on any one monotonic clock of the owner's.
pub struct RacingDial<F: Fabric = Tcp> {
    /// This host's, the preferred first.
    interfaces: Vec<DeviceId>,
    first: Address,
    /// The address that worked last. Only its refusal says that the peer is gone, since a firewall
    /// may refuse every call to another.
    trusted: Address,
    untried: std::vec::IntoIter<Address>,
    attempts: Vec<(F::Dial, Address)>,
    last_attempt_at: Duration,
    failure: Option<Error>,
}

impl<F: Fabric> RacingDial<F> {
    /// Tries `addresses` in order, each from the first of `interfaces` that is on its subnet.
    ///
    /// # Panics
    /// If there is no address.
    pub fn new(network: &Network<F>, interfaces: Vec<DeviceId>, addresses: Vec<Address>) -> Self {
        let first = addresses[0].clone();
        Self {
            interfaces,
            trusted: network.last_working_address(&first),
            first,
            untried: addresses.into_iter(),
            attempts: Vec::new(),
            last_attempt_at: Duration::ZERO,
            failure: None,
        }
    }

    /// The channel, once it is open. [`ErrorKind::Refused`] means that the listener is gone.
    pub fn poll(&mut self, network: &Network<F>, now: Duration) -> Result<Option<Channel<F>>> {
        if (self.attempts.is_empty() || self.head_start_is_over(now))
            && let Some(address) = self.untried.next()
        {
            self.last_attempt_at = now;
            self.start_attempt(network, address);
        }
        for index in (0..self.attempts.len()).rev() {
            let Some(outcome) = network.poll_dial(&mut self.attempts[index].0).transpose() else {
                continue;
            };
            let (_, address) = self.attempts.remove(index);
            match outcome {
                Ok(channel) => {
                    network.record_working_address(&self.first, address);
                    return Ok(Some(channel));
                }
                Err(cause) => self.record_failure(network, &address, cause),
            }
        }
        // A refusal need not wait for an address that stays silent.
        let has_waited = self.is_refused() && self.head_start_is_over(now);
        let is_over = self.untried.len() == 0 && (self.attempts.is_empty() || has_waited);
        self.failure.take_if(|_| is_over).map_or(Ok(None), Err)
    }

    fn head_start_is_over(&self, now: Duration) -> bool {
        now > self.last_attempt_at + HEAD_START
    }

    fn start_attempt(&mut self, network: &Network<F>, address: Address) {
        let is_direct = |&interface: &_| network.reach(interface, &address) == Reach::Direct;
        let interface = self.interfaces.iter().copied().find(is_direct).unwrap_or(0);
        match network.dial(interface, &address, Qos::default()) {
            Ok(dial) => self.attempts.push((dial, address)),
            Err(cause) => self.record_failure(network, &address, cause),
        }
    }

    fn is_refused(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.kind() == ErrorKind::Refused)
    }

    fn record_failure(&mut self, network: &Network<F>, address: &Address, mut cause: Error) {
        if cause.kind() == ErrorKind::Refused && *address != self.trusted {
            cause = error!(Remote, "{cause}");
        }
        if !self.is_refused() {
            self.failure = Err::<(), _>(cause).context(|| network.describe(address)).err();
        }
    }
}
