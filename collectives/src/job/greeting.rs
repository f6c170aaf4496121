//! How a member and the server begin: with a hello, and before that a handshake if there is a key.
//!
//! A server with a key says only that it needs one. Its hello, which names the job, is the first
//! thing that it encrypts, and it reads nothing but a handshake from a caller in the clear.

use super::control::{Connection, Message, VERSION};
use std::net::IpAddr;
use weft_core::Result;
use weft_encryption::{Initiator, Key, Refusal, respond};

/// Keeps a handshake that was made for another of Weft's listeners from serving here.
const PROLOGUE: &[u8] = b"weft rendezvous";

/// A member's connection to a port that may be its server's.
pub struct Call {
    pub connection: Connection,
    initiator: Option<Initiator>,
}

/// What a [`Call`] has come to.
pub enum Answer {
    Pending,
    /// The job's server, with its version.
    Server(u32),
    /// A server with which the caller has no key in common. It may be another job's.
    Refused(Refusal),
    Stranger,
}

impl Call {
    pub fn new(connection: Connection) -> Self {
        Self { connection, initiator: None }
    }

    pub fn poll(&mut self, job: u64, key: Option<&Key>) -> Result<Answer> {
        loop {
            let message = match self.connection.receive() {
                Ok(Some(message)) => message,
                Ok(None) => return Ok(Answer::Pending),
                Err(_) => return Ok(Answer::Stranger),
            };
            let is_clear = !self.connection.is_encrypted();
            match (message, key, self.initiator.take()) {
                (Message::Hello { job: theirs, version }, _, None) if theirs == job => {
                    if key.is_some() && is_clear {
                        return Ok(self.refuse(Refusal::NoKey));
                    }
                    return Ok(Answer::Server(version));
                }
                (Message::KeyRequired, None, _) => return Ok(self.refuse(Refusal::KeyNeeded)),
                (Message::KeyRequired, Some(key), None) if is_clear => {
                    let (initiator, first) = Initiator::start(key, PROLOGUE)?;
                    self.connection.send(&Message::Handshake(first));
                    self.initiator = Some(initiator);
                }
                (Message::Handshake(answer), _, Some(initiator)) => {
                    let Ok(session) = initiator.finish(&answer) else {
                        return Ok(Answer::Stranger);
                    };
                    if self.connection.encrypt(session).is_err() {
                        return Ok(Answer::Stranger);
                    }
                }
                (Message::Refused(refusal), _, Some(_)) => return Ok(Answer::Refused(refusal)),
                _ => return Ok(Answer::Stranger),
            }
        }
    }

    /// Tells the server too, so that it can explain the missing rank.
    fn refuse(&mut self, refusal: Refusal) -> Answer {
        self.connection.send(&Message::Refused(refusal));
        Answer::Refused(refusal)
    }
}

/// The server's side of each call, up to the caller's request to join.
pub struct Greeter {
    job: u64,
    key: Option<Key>,
    /// The last caller that had no key in common with us.
    refused: Option<(Option<IpAddr>, Refusal)>,
}

/// What has become of one of the server's callers.
pub enum Caller {
    Pending(Connection),
    /// With its first message, which is authentic if there is a key.
    Spoke(Connection, Message),
    Dropped,
}

impl Greeter {
    pub fn new(job: u64, key: Option<Key>) -> Self {
        Self { job, key, refused: None }
    }

    pub fn greet(&self, caller: &mut Connection) {
        if self.needs_handshake(caller) {
            caller.send(&Message::KeyRequired);
        } else {
            caller.send(&Message::Hello { job: self.job, version: VERSION });
        }
    }

    pub fn poll(&mut self, mut caller: Connection) -> Caller {
        let message = match caller.receive() {
            Ok(Some(message)) => message,
            Ok(None) => return Caller::Pending(caller),
            Err(_) => return Caller::Dropped,
        };
        let needed_key = self.key.as_ref().filter(|_| !caller.is_encrypted());
        let refusal = match (message, needed_key) {
            (Message::Handshake(first), Some(key)) => match respond(key, PROLOGUE, &first) {
                Ok((session, answer)) => {
                    caller.send(&Message::Handshake(answer));
                    if caller.encrypt(session).is_err() {
                        return Caller::Dropped;
                    }
                    self.greet(&mut caller);
                    return Caller::Pending(caller);
                }
                Err(_) => Refusal::OtherKey,
            },
            (_, Some(_)) => Refusal::KeyNeeded,
            (Message::Refused(_), None) if self.key.is_none() => Refusal::NoKey,
            (message, None) => return Caller::Spoke(caller, message),
        };
        self.refused = Some((caller.peer(), refusal));
        caller.send(&Message::Refused(refusal));
        Caller::Dropped
    }

    /// The last refusal in words, if there has been one.
    pub fn describe_refusal(&self) -> Option<String> {
        let (peer, refusal) = self.refused?;
        let from = peer.map(|peer| format!(" from {peer}")).unwrap_or_default();
        Some(format!("rank 0 refused a call{from}: {}", refusal.for_listener()))
    }

    fn needs_handshake(&self, caller: &Connection) -> bool {
        self.key.is_some() && !caller.is_encrypted()
    }
}
