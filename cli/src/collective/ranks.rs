//! The other ranks of a local trial. This process is rank 0.

use crate::child;
use crate::exit::{Failure, Result, Status};
use std::process::{Child, Stdio};
use std::thread;
use std::time::{Duration, Instant};
use weft_collectives::Launch;

pub struct Followers(Vec<Child>);

impl Followers {
    pub fn start(launch: &Launch) -> Result<Self> {
        let mut followers = Self(Vec::new());
        for rank in 1..launch.ranks() {
            let mut command = child::follower()?;
            command.stdin(Stdio::null());
            let numbers = [
                ("RANK", rank),
                ("LOCAL_RANK", rank),
                ("WORLD_SIZE", launch.ranks()),
                ("MASTER_PORT", launch.port().into()),
            ];
            command.envs(numbers.map(|(name, number)| (name, number.to_string())));
            command.env("MASTER_ADDR", "127.0.0.1").env_remove("TORCHELASTIC_RUN_ID");
            followers.0.push(command.spawn().map_err(|cause| {
                Failure::usage(format!("cannot start rank {rank}: {cause}; ask for fewer ranks"))
            })?);
        }
        Ok(followers)
    }

    /// Waits for them to exit, and adds to rank 0's `result` what only their parent can see.
    pub fn finish(mut self, result: Result<Status>) -> Result<Status> {
        let patience = Duration::from_secs(if result.is_ok() { 60 } else { 1 });
        let (start, mut abnormal_end) = (Instant::now(), None);
        for (rank, follower) in (1..).zip(&mut self.0) {
            while start.elapsed() < patience && matches!(follower.try_wait(), Ok(None)) {
                thread::sleep(Duration::from_millis(1));
            }
            // After a failure, only a crash is news.
            let what = match follower.try_wait().ok().flatten() {
                Some(status) if status.success() => continue,
                Some(status) if result.is_ok() || status.code().is_none() => {
                    child::describe(status)
                }
                None if result.is_ok() => "did not exit".into(),
                _ => continue,
            };
            abnormal_end.get_or_insert(format!("rank {rank} {what}"));
        }
        match (result, abnormal_end) {
            (result, None) => result,
            (Ok(_), Some(abnormal_end)) => {
                Err(Failure::failed(format!("{abnormal_end} at the end")))
            }
            (Err(cause), Some(abnormal_end)) => {
                Err(Failure::failed(format!("{abnormal_end}: {}", cause.message)))
            }
        }
    }
}

impl Drop for Followers {
    fn drop(&mut self) {
        for follower in &mut self.0 {
            // It has usually ended already.
            let _ = follower.kill().and_then(|()| follower.wait());
        }
    }
}
