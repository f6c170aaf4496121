//! An open channel, and what its end means.

use std::time::Duration;
use weft_core::fabric::{Event, Fabric, Link, Posted};
use weft_core::{Context, Error, Result, error};
use weft_tcp::Tcp;

/// After a link's channel has closed, the peer's last notes get this long to arrive on the link.
pub const CLOSE_GRACE: Duration = Duration::from_millis(150);

/// The failure of a link whose channel closed at least [`CLOSE_GRACE`] ago.
pub fn peer_hung_up() -> Error {
    error!(Remote, "the peer has exited, or has dropped the link")
}

/// Carries short messages both ways, in order. No call waits.
pub struct Channel<F: Fabric = Tcp>(pub(crate) F::Link);

impl<F: Fabric> Channel<F> {
    /// Sends this end's half of the handshake, which must be its first message.
    pub fn send_first(&mut self, message: &[u8]) -> Result<()> {
        // With a key, a caller's message leaves only while it waits for the answer.
        match self.send(message)? {
            Posted::Yes => Ok(()),
            Posted::Busy => Err(error!(Remote, "the out-of-band channel was reset")),
        }
    }

    /// The other end's half of the handshake, once it has come, even if that end has hung up since.
    /// Any further messages that have come are discarded.
    pub fn receive_first(&mut self) -> Result<Option<Vec<u8>>> {
        let mut first = None;
        let polled = self.receive(|message| _ = first.get_or_insert_with(|| message.to_vec()));
        if first.is_none() {
            polled.context(|| "the out-of-band channel failed")?;
        }
        Ok(first)
    }

    /// Sends `message`, if there is room.
    pub fn send(&mut self, message: &[u8]) -> Result<Posted> {
        let posted = self.0.tell(message)?;
        self.0.push()?;
        Ok(posted)
    }

    /// Passes each message that has come to `sink`. Then fails if the channel has closed.
    pub fn receive(&mut self, mut sink: impl FnMut(&[u8])) -> Result<()> {
        self.0.poll(&mut |event| {
            if let Event::Note(message) = event {
                sink(message);
            }
        })
    }

    /// Fails if the peer's host has stopped answering. A process that is merely late passes.
    pub fn check_host(&mut self, now: Duration) -> Result<()> {
        self.0.tend(now)
    }
}

/// Holds a channel that carries nothing after the handshake, to learn when the peer hangs up.
///
/// The channel's silence means nothing, since it may take another path than the link.
pub struct HangUpDetector<F: Fabric = Tcp>(State<F>);

enum State<F: Fabric> {
    Open(Channel<F>),
    Closed { at: Duration },
}

impl<F: Fabric> HangUpDetector<F> {
    /// Takes over a channel whose handshake is done.
    pub fn new(channel: Channel<F>) -> Self {
        Self(State::Open(channel))
    }

    /// Fails from [`CLOSE_GRACE`] after the call that finds the channel closed.
    pub fn check(&mut self, now: Duration) -> Result<()> {
        match &mut self.0 {
            State::Open(channel) => {
                if channel.receive(|_| {}).is_err() {
                    self.0 = State::Closed { at: now };
                }
                Ok(())
            }
            State::Closed { at } if now > *at + CLOSE_GRACE => Err(peer_hung_up()),
            State::Closed { .. } => Ok(()),
        }
    }
}
