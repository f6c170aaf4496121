//! What the service thread sleeps on.

use rustix::buffer::spare_capacity;
use rustix::event::{EventfdFlags, Timespec, epoll, eventfd};
use rustix::io::Errno;
use std::os::fd::OwnedFd;
use std::time::Duration;
use weft_core::fabric::Readiness;
use weft_core::{CloseOnFork, Context, Result};

/// A peer's name within this engine. It is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PeerKey(pub u64);

/// Whose descriptor is ready.
#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Listener,
    Peer(PeerKey),
}

/// What a descriptor is watched for.
#[derive(Clone, Copy)]
pub enum Interest {
    Input,
    /// Only the end of a socket's connection.
    HangUp,
}

const LISTENER: u64 = u64::MAX;
const NOTIFIER: u64 = u64::MAX - 1;

pub struct Poller {
    epoll: CloseOnFork<OwnedFd>,
    notifier: CloseOnFork<OwnedFd>,
}

/// Room for what one wait reports.
pub struct Events(Vec<epoll::Event>);

impl Events {
    pub fn new() -> Self {
        Self(Vec::with_capacity(256))
    }
}

impl Poller {
    pub fn new() -> Result<Self> {
        let open = || {
            let epoll = CloseOnFork::open(|| Ok(epoll::create(epoll::CreateFlags::CLOEXEC)?))?;
            let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
            let notifier = CloseOnFork::open(|| Ok(eventfd(0, flags)?))?;
            let data = epoll::EventData::new_u64(NOTIFIER);
            epoll::add(&*epoll, &*notifier, data, epoll::EventFlags::IN)?;
            std::io::Result::Ok(Self { epoll, notifier })
        };
        open().context(|| "cannot start the service thread")
    }

    /// Has the next readiness reported once. Returns false if the owner must be polled instead.
    /// Closing a descriptor is all that it takes to remove it.
    pub fn arm(&self, readiness: Readiness<'_>, interest: Interest, source: Source) -> bool {
        let Readiness::Descriptor(descriptor) = readiness else { return false };
        let data = epoll::EventData::new_u64(match source {
            Source::Listener => LISTENER,
            Source::Peer(key) => key.0,
        });
        let flags = epoll::EventFlags::ONESHOT
            | match interest {
                Interest::Input => epoll::EventFlags::IN,
                Interest::HangUp => epoll::EventFlags::RDHUP,
            };
        match epoll::modify(&*self.epoll, descriptor, data, flags) {
            Err(Errno::NOENT) => epoll::add(&*self.epoll, descriptor, data, flags).is_ok(),
            modified => modified.is_ok(),
        }
    }

    /// Stops watching, which spares the kernel a call of the poller for each packet.
    pub fn disarm(&self, readiness: Readiness<'_>) {
        if let Readiness::Descriptor(descriptor) = readiness {
            // It fails only if the descriptor is not watched.
            let _ = epoll::delete(&*self.epoll, descriptor);
        }
    }

    /// Ends the current wait, or else the next.
    pub fn notify(&self) {
        // It fails only if the counter is full, and so readable already.
        let _ = rustix::io::write(&*self.notifier, &1u64.to_ne_bytes());
    }

    pub fn wait(&self, events: &mut Events, timeout: Duration, mut ready: impl FnMut(Source)) {
        let timeout = Timespec::try_from(timeout).ok();
        // It fails only if it is interrupted, which is as good as a timeout.
        let _ = epoll::wait(&*self.epoll, spare_capacity(&mut events.0), timeout.as_ref());
        for event in events.0.drain(..) {
            match { event.data }.u64() {
                NOTIFIER => _ = rustix::io::read(&*self.notifier, &mut [0; 8]),
                LISTENER => ready(Source::Listener),
                key => ready(Source::Peer(PeerKey(key))),
            }
        }
    }
}
