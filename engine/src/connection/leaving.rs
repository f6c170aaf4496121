//! How long a connection that is closed, or whose process is exiting, holds that process back.
//!
//! A small send completes when it is copied, and its message may yet need sending again. A
//! receive completes when its bytes land, and its sender would fail if it never heard so.

use super::life::{LONG_WAIT, Life};
use crate::host::Topic;
use std::time::Duration;
use weft_core::fabric::Fabric;
use weft_core::{Error, error, warn};

/// What the peer would lose if this process exited now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Debt {
    None,
    /// Only the news that its sends have landed, which is on a link that seems sound.
    News,
    /// Messages, or news that has no link to take.
    Delivery,
}

/// The wait of one connection.
pub struct Leaving {
    since: Duration,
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
        Self { since: now, has_warned: false }
    }

    pub fn step<F: Fabric>(&mut self, debt: Debt, life: &Life<F>, now: Duration) -> Step {
        let (waited, timeout) = (now.saturating_sub(self.since), life.host.settings.timeout);
        if waited > timeout {
            return Step::GiveUp(error!(Remote, "it did not answer in {timeout:?} (WEFT_TIMEOUT)"));
        }
        match debt {
            Debt::None => return Step::Leave,
            // A link that has lasted this long has delivered it to a peer that is merely late.
            Debt::News if waited > LONG_WAIT => return Step::Leave,
            Debt::News | Debt::Delivery => {}
        }
        if waited > LONG_WAIT
            && !std::mem::replace(&mut self.has_warned, true)
            && life.host.may_warn(Topic::Waiting)
        {
            warn!(
                "{} has not received the last messages yet; this process keeps trying for up to \
                 {timeout:?} (WEFT_TIMEOUT), and they are lost if that fails or it is killed",
                life.peer()
            );
        }
        Step::Wait
    }
}

/// Says that a connection has ended with `sends` completed sends in doubt, if there are any.
pub fn warn_of_loss<F: Fabric>(sends: u64, life: &Life<F>, cause: &Error) {
    if sends > 0 && life.host.may_warn(Topic::Undelivered) {
        warn!("{} may not have received the last {sends} completed sends: {cause}", life.peer());
    }
}
