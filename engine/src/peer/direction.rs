//! What sending and receiving peers have in common.

use super::common::Common;
use super::flow_table::FlowTable;
use super::health::GiveUp;
use super::leaving::{Leaving, Step, Undelivered};
use crate::flow::{Fault, FlowEnd, Unfinished};
use crate::ids::FlowKey;
use crate::status::RailView;
use crate::wire::record::Oversize;
use std::time::Duration;
use weft_core::fabric::Fabric;
use weft_core::transport::{MAX_GROUP, Request};
use weft_core::{Error, Result, error};

type LinkOf<P> = <<P as Peer>::Fabric as Fabric>::Link;

pub trait Peer: Send + Sized + 'static {
    type Fabric: Fabric;
    type Flow: FlowEnd;

    fn parts(&mut self) -> (&mut Common<Self::Fabric>, &mut FlowTable<Self::Flow>);

    /// Takes what the acceptor has left, polls every link, redials, and sends what is owed. With
    /// `is_periodic`, it also does what is due once in a tick.
    fn tick(&mut self, now: Duration, is_periodic: bool);

    fn test(
        &mut self,
        flow: FlowKey,
        request: Request,
        sizes: &mut [usize; MAX_GROUP],
    ) -> Result<Option<usize>>;

    /// Fails `flow`, tells the other end, and drops every link that may touch the flow's buffers.
    /// They are free once those links have closed. The other flows recover on new links.
    fn abort(&mut self, flow: FlowKey, error: &Error, oversize: Option<Oversize>);

    /// Begins to close a flow that has no request pending.
    fn close(&mut self, flow: FlowKey);

    /// Fails every flow with `error`, and gives up the links for good.
    fn end(&mut self, error: &Error);

    /// Fixes what `flow` must deliver before the process may exit, and sends what the other end
    /// would otherwise wait for.
    fn prepare_to_leave(&mut self, flow: FlowKey);

    fn undelivered(&self, flow: FlowKey) -> Undelivered;

    /// Whether `flow` would suffer if the peer had no link for long.
    fn is_waiting(flow: &Self::Flow) -> bool;

    /// Whether links may have been given a buffer of `flow`.
    fn is_transferring(flow: &Self::Flow) -> bool;

    /// Whether every link that it wants is in use, and no handshake is under way.
    fn is_at_rest(&self) -> bool;

    fn rails(&self) -> impl Iterator<Item = RailView<'_, LinkOf<Self>>>;

    fn links(&mut self) -> impl Iterator<Item = &mut LinkOf<Self>>;

    #[inline(always)]
    fn common(&mut self) -> &mut Common<Self::Fabric> {
        self.parts().0
    }

    #[inline(always)]
    fn flows(&mut self) -> &mut FlowTable<Self::Flow> {
        self.parts().1
    }

    /// Gives a flow the tables that it needs for messages.
    #[cold]
    fn allocate_tables(&mut self, flow: FlowKey) {
        let (common, flows) = self.parts();
        flows.allocate_tables(flow, common.host.now());
        common.wake();
    }

    #[cold]
    fn handle_fault(&mut self, flow: FlowKey, fault: Fault) {
        match fault {
            Fault::Oversize(oversize) => {
                let error = self.common().remote.oversize(oversize);
                self.abort(flow, &error, Some(oversize));
            }
            Fault::Protocol(cause) => self.handle_protocol_error(&cause),
        }
    }

    #[cold]
    fn handle_protocol_error(&mut self, cause: &Error) {
        let error = self.common().remote.protocol_error(cause);
        self.end(&error);
    }

    /// What the flows that are [waiting](Self::is_waiting) have not finished, if there are any.
    fn waiting(&mut self) -> Option<Unfinished> {
        let waiting = self.flows().active().filter(|(_, entry)| Self::is_waiting(&entry.flow));
        waiting.map(|(_, entry)| entry.flow.unfinished()).reduce(|sum, more| sum + more)
    }

    #[cold]
    fn give_up(&mut self, verdict: GiveUp) {
        let (error, is_affected): (_, fn(&Self::Flow) -> bool) = match &verdict {
            GiveUp::All(error) => return self.end(error),
            GiveUp::Waiting(error) => (error, Self::is_waiting),
            GiveUp::Transferring(error) => (error, Self::is_transferring),
        };
        let affected = self.flows().active().filter(|(_, entry)| is_affected(&entry.flow));
        let affected: Vec<_> = affected.map(|(flow, _)| flow).collect();
        if affected.is_empty() && matches!(verdict, GiveUp::Transferring(_)) {
            self.end(error);
        }
        affected.into_iter().for_each(|flow| self.abort(flow, error, None));
    }

    fn begin_leaving(&mut self, flow: FlowKey) {
        let (common, flows) = self.parts();
        flows[flow].leaving = Some(Leaving::new(common.host.now()));
        common.request_fast_poll();
        self.prepare_to_leave(flow);
    }

    /// Whether the process must stay for the sake of `flow`'s other end. Fails a flow whose time
    /// is up.
    fn must_stay(&mut self, flow: FlowKey) -> bool {
        let undelivered = self.undelivered(flow);
        let (Common { host, remote, .. }, flows) = self.parts();
        let entry = &mut flows[flow];
        let Some(leaving) = entry.leaving.as_mut().filter(|_| entry.failure.is_none()) else {
            return false;
        };
        match leaving.step(undelivered, host, remote) {
            Step::Wait => return true,
            Step::Leave => {}
            Step::GiveUp(error) => self.abort(flow, &error, None),
        }
        false
    }

    /// The flows that their owners have dropped, and that await the other end's answer.
    fn closing_flows(&mut self) -> Vec<FlowKey> {
        let closing = self.flows().active().filter(|(_, entry)| !entry.is_owned());
        closing.map(|(flow, _)| flow).collect()
    }
}

/// What ends a flow that its own owner has closed.
pub fn closed_here() -> Error {
    error!(Usage, "the connection is closed")
}
