//! How a command ends.

use std::fmt::Display;

/// The exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Success = 0,
    /// What was measured or checked failed.
    Failed = 1,
    /// Nothing was tested: the arguments are wrong, or the target does not load.
    Usage = 2,
    /// As in a shell: the command to run exists and cannot be executed.
    NotExecutable = 126,
    /// As in a shell: the command to run does not exist.
    NotFound = 127,
}

impl Status {
    pub fn passed(passed: bool) -> Self {
        if passed { Self::Success } else { Self::Failed }
    }
}

/// Why a command could not give its answer.
#[derive(Debug)]
pub struct Failure {
    pub status: Status,
    pub message: String,
}

impl Failure {
    pub fn usage(message: impl Display) -> Self {
        Self { status: Status::Usage, message: message.to_string() }
    }

    pub fn failed(message: impl Display) -> Self {
        Self { status: Status::Failed, message: message.to_string() }
    }
}

impl From<weft_core::Error> for Failure {
    fn from(error: weft_core::Error) -> Self {
        Self::failed(error)
    }
}

pub type Result<T, E = Failure> = std::result::Result<T, E>;
