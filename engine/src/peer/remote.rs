//! Who is at the other end, and how errors name it.

use crate::ids::PeerId;
use crate::wire::record::Oversize;
use std::fmt;
use weft_core::{Error, error};

/// What this end of a peer does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Sender,
    Receiver,
}

pub struct Remote {
    pub id: PeerId,
    pub role: Role,
    /// Its host's name and process id, once it has answered.
    pub name: Option<String>,
    /// That of the device that it chose for the first connection.
    pub address: String,
}

impl fmt::Display for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.name.as_deref().unwrap_or("the peer"), self.address)
    }
}

impl Remote {
    /// Whether it has answered at least once.
    pub fn is_established(&self) -> bool {
        self.name.is_some()
    }

    /// Names the path from the local `device` to its `address`.
    pub fn describe_path(&self, device: &str, address: &str) -> String {
        let name = self.name.as_deref().unwrap_or("the peer");
        format!("the path from {device} to {name} at {address}")
    }

    pub fn oversize(&self, Oversize { len, room }: Oversize) -> Error {
        error!(
            Usage,
            "a message of {len} bytes {} {self} does not fit its receive of {room} bytes; \
             check that all ranks call the same collective with the same count and type, and \
             have the same NCCL_PROTO, NCCL_ALGO and NCCL_BUFFSIZE",
            if self.role == Role::Sender { "to" } else { "from" }
        )
    }

    pub fn protocol_error(&self, cause: &Error) -> Error {
        Error::new(cause.kind(), format!("connection with {self}: {cause}"))
    }

    pub fn closed(&self) -> Error {
        error!(Remote, "{self} closed the connection; look for an earlier error in its log")
    }

    pub fn has_no_listener(&self) -> Error {
        error!(
            Remote,
            "cannot connect to {self}, whose listener is gone or has had its one connection"
        )
    }
}
