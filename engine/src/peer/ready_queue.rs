use crate::ids::FlowKey;

/// The flows that have one kind of work, each at most once, in the order of their turns. A flow may
/// have gone since it was added, so whoever takes a key checks for the work again.
#[derive(Default)]
pub struct ReadyQueue {
    /// The first flow and the last.
    ends: Option<(FlowKey, FlowKey)>,
    /// By key: the flow behind each one that is queued. The last has itself.
    next: Vec<Option<FlowKey>>,
}

impl ReadyQueue {
    /// Makes room for a new flow, so that adding it never allocates.
    pub fn reserve(&mut self, flow: FlowKey) {
        self.next.resize(self.next.len().max(flow.index() + 1), None);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ends.is_none()
    }

    #[inline(always)]
    pub fn push(&mut self, flow: FlowKey) {
        let next = &mut self.next[flow.index()];
        if next.is_some() {
            return;
        }
        *next = Some(flow);
        match &mut self.ends {
            Some((_, last)) => self.next[std::mem::replace(last, flow).index()] = Some(flow),
            None => self.ends = Some((flow, flow)),
        }
    }

    #[inline]
    pub fn front(&self) -> Option<FlowKey> {
        self.ends.map(|(first, _)| first)
    }

    #[inline]
    pub fn pop(&mut self) -> Option<FlowKey> {
        let (first, last) = self.ends?;
        let second = self.next[first.index()].take().filter(|_| first != last);
        self.ends = second.map(|second| (second, last));
        Some(first)
    }

    /// Ends the turn of the flow at the front, which has work left.
    #[inline]
    pub fn rotate(&mut self) {
        if let Some(flow) = self.pop() {
            self.push(flow);
        }
    }
}
