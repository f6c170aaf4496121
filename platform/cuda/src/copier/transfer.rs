//! One copy, as its owner and the copier's thread see it.

use super::{Block, Copier};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;
use weft_core::{Result, lock};

#[derive(Clone, Copy)]
pub enum Direction {
    In,
    Out,
}

enum Stage {
    Queued,
    /// The driver may touch both sides.
    Running,
    Ended(Result<()>),
}

pub struct Job {
    pub direction: Direction,
    pub gpu: u64,
    pub host: usize,
    pub len: usize,
    pub is_pinned: bool,
    stage: Mutex<Stage>,
}

impl Job {
    /// Returns false if it was cancelled.
    pub fn begin(&self) -> bool {
        let mut stage = lock(&self.stage);
        let is_queued = matches!(*stage, Stage::Queued);
        if is_queued {
            *stage = Stage::Running;
        }
        is_queued
    }

    pub fn end(&self, outcome: Result<()>) {
        *lock(&self.stage) = Stage::Ended(outcome);
    }
}

/// A copy that has been asked for, with its block. Dropping it cancels the copy or waits for it.
pub struct Transfer {
    job: Arc<Job>,
    copier: &'static Copier,
    block: Block,
}

impl Transfer {
    pub(super) fn new(
        copier: &'static Copier,
        direction: Direction,
        block: Block,
        gpu: u64,
    ) -> (Self, Arc<Job>) {
        let job = Arc::new(Job {
            direction,
            gpu,
            host: block.address().expose_provenance(),
            len: block.size(),
            is_pinned: block.is_pinned(),
            stage: Stage::Queued.into(),
        });
        (Self { job: Arc::clone(&job), copier, block }, job)
    }

    /// Whether the copy is complete. The copies of one copier complete in order.
    pub fn is_complete(&self) -> Result<bool> {
        match &*lock(&self.job.stage) {
            Stage::Ended(outcome) => return outcome.clone().map(|()| true),
            Stage::Running => return Ok(false),
            Stage::Queued => {}
        }
        self.copier.check_start().map(|()| false)
    }

    /// Gives the copy up if it has not begun. Returns whether nothing touches either side any more.
    pub fn poll_cancel(&self) -> bool {
        let mut stage = lock(&self.job.stage);
        if matches!(*stage, Stage::Queued) {
            *stage = Stage::Ended(Err(weft_core::error!(Usage, "the copy was cancelled")));
        }
        matches!(*stage, Stage::Ended(_))
    }

    /// Its host side, which is the driver's until the copy is complete.
    pub fn block(&self) -> &Block {
        &self.block
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        while !self.poll_cancel() {
            thread::sleep(Duration::from_micros(50));
        }
    }
}
