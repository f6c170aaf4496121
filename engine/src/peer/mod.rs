//! A peer holds the links to one remote process, and carries the flows of all connections over
//! them. Puts go one way on a link, so there is one peer for each direction: [`Sending`] dials the
//! links and leads each recovery, and [`Receiving`] follows. Each traffic class has its own, and so
//! has each set of devices.

mod closing_links;
mod common;
mod direction;
mod flow_table;
mod health;
mod leaving;
mod lock;
mod mailbox;
mod outage;
mod ready_queue;
mod receiving;
mod remote;
mod sending;
mod shared;
mod stats_collector;
mod tally;

pub use direction::Peer;
pub use mailbox::{Arrival, Mailbox};
pub use receiving::{Accepted, Receiving};
pub use remote::Role;
pub use sending::{Opening, Sending};
pub use shared::Shared;
