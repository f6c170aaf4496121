//! The listeners that NCCL holds, each of which takes one connection.

use crate::endpoints::LocalEndpoints;
use crate::ids::Token;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use weft_core::{Result, error, lock};

enum Listening<T> {
    Waiting(Arc<LocalEndpoints>),
    Connected(T),
}

/// Its lock may be taken under a peer's.
pub struct Tokens<T>(Mutex<HashMap<Token, Listening<T>>>);

impl<T> Tokens<T> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.0).is_empty()
    }

    pub fn issue(&self, token: Token, endpoints: Arc<LocalEndpoints>) {
        lock(&self.0).insert(token, Listening::Waiting(endpoints));
    }

    /// Those of a token that has not been used.
    pub fn endpoints(&self, token: Token) -> Option<Arc<LocalEndpoints>> {
        match lock(&self.0).get(&token)? {
            Listening::Waiting(endpoints) => Some(Arc::clone(endpoints)),
            Listening::Connected(_) => None,
        }
    }

    /// If `token` has not been used, gives its listener the connection that `open` makes.
    pub fn redeem(&self, token: Token, open: impl FnOnce() -> T) {
        if let Some(listening @ Listening::Waiting(_)) = lock(&self.0).get_mut(&token) {
            *listening = Listening::Connected(open());
        }
    }

    /// The connection that used `token`, once one has.
    pub fn take_connection(&self, token: Token) -> Result<Option<T>> {
        let is_connected =
            lock(&self.0).get(&token).map(|it| matches!(it, Listening::Connected(_)));
        match is_connected {
            Some(true) => Ok(self.revoke(token)),
            Some(false) => Ok(None),
            None => Err(error!(
                Usage,
                "this listener has had its one connection, or was left unasked for too long; listen again"
            )),
        }
    }

    /// Ends a token, and returns any connection that nobody took.
    pub fn revoke(&self, token: Token) -> Option<T> {
        match lock(&self.0).remove(&token)? {
            Listening::Waiting(_) => None,
            Listening::Connected(connection) => Some(connection),
        }
    }
}
