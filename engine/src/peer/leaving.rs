//! How long a connection that is closed, or whose process is exiting, holds that process back.
//!
//! A small send completes when it is copied, and its message may yet need sending again. A
//! receive completes when its bytes land, and its sender would fail if it never heard so.

use super::remote::Remote;
use crate::clock::LONG_WAIT;
use crate::host::Host;
use crate::throttle::Topic;
use std::time::Duration;
use weft_core::fabric::Fabric;
use weft_core::{Error, error, warn};

/// A process that runs answers within a tick. One that takes this long is stopped, and its host
/// keeps the notes for it.
const READ_WAIT: Duration = Duration::from_secs(1);

/// What the other end would lose if this process exited now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Undelivered {
    Nothing,
    /// Only notes that its host holds. They are lost if it drops the link to abort another flow
    /// before it has read them.
    Unread,
    /// Only the `Done`s for its sends, which are on a link that seems sound.
    DonesOnLink,
    /// Messages, or `Done`s that have no link to take.
    Data,
}

impl Undelivered {
    /// For a flow whose last notes the other host holds.
    pub fn on_host(has_siblings: bool) -> Self {
        if has_siblings { Self::Unread } else { Self::Nothing }
    }
}

/// The wait of one connection.
pub struct Leaving {
    since: Duration,
    /// How long it had waited when its notes were first found [unread](Undelivered::Unread).
    unread_after: Option<Duration>,
    has_warned: bool,
}

pub enum Step {
    Wait,
    Leave,
    /// The time is up, and the connection must fail.
    GiveUp(Error),
}

impl Leaving {
    pub fn new(now: Duration) -> Self {
        Self { since: now, unread_after: None, has_warned: false }
    }

    pub fn step<F: Fabric>(
        &mut self,
        undelivered: Undelivered,
        host: &Host<F>,
        remote: &Remote,
    ) -> Step {
        let (waited, timeout) = (host.now().saturating_sub(self.since), host.settings.timeout);
        if waited > timeout {
            return Step::GiveUp(error!(Remote, "it did not answer in {timeout:?} (WEFT_TIMEOUT)"));
        }
        let unread_after = self.unread_after.take().unwrap_or(waited);
        match undelivered {
            Undelivered::Nothing => return Step::Leave,
            Undelivered::Unread => {
                self.unread_after = Some(unread_after);
                return if waited > unread_after + READ_WAIT { Step::Leave } else { Step::Wait };
            }
            // A link that has lasted this long has delivered them to a peer that is merely late.
            Undelivered::DonesOnLink if waited > LONG_WAIT => return Step::Leave,
            Undelivered::DonesOnLink | Undelivered::Data => {}
        }
        if waited > LONG_WAIT
            && !std::mem::replace(&mut self.has_warned, true)
            && host.may_warn(Topic::Waiting)
        {
            warn!(
                "{remote} has not received the last messages yet; this process keeps trying for up \
                 to {timeout:?} (WEFT_TIMEOUT), and they are lost if that fails or it is killed"
            );
        }
        Step::Wait
    }
}
