use crate::ids::FlowKey;
use std::collections::VecDeque;

/// The flows that have one kind of work, each at most once, in the order of their turns. A flow may
/// have gone since it was added, so whoever takes a key checks for the work again.
#[derive(Default)]
pub struct ReadyQueue {
    order: VecDeque<FlowKey>,
    /// By key.
    is_queued: Vec<bool>,
}

impl ReadyQueue {
    /// Makes room for a new flow, so that adding it never allocates.
    pub fn reserve(&mut self, flow: FlowKey) {
        self.is_queued.resize(self.is_queued.len().max(flow.index() + 1), false);
        self.order.reserve(self.is_queued.len() - self.order.len());
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }

    #[inline(always)]
    pub fn push(&mut self, flow: FlowKey) {
        if !self.is_queued[flow.index()] {
            self.append(flow);
        }
    }

    fn append(&mut self, flow: FlowKey) {
        self.is_queued[flow.index()] = true;
        self.order.push_back(flow);
    }

    #[inline]
    pub fn front(&self) -> Option<FlowKey> {
        self.order.front().copied()
    }

    #[inline]
    pub fn pop(&mut self) -> Option<FlowKey> {
        self.order.pop_front().inspect(|flow| self.is_queued[flow.index()] = false)
    }

    /// Ends the turn of the flow at the front, which has work left.
    #[inline]
    pub fn rotate(&mut self) {
        if let Some(flow) = self.order.pop_front() {
            self.order.push_back(flow);
        }
    }
}
