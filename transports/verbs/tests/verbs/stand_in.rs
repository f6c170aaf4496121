//! Runs the shipped library on a described host, through the program that `c/` builds.

use crate::output_of;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
pub use weft_testing::nic::Host;

/// The program that calls a plugin as NCCL does.
pub fn driver() -> PathBuf {
    static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("verbs");
        let build = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/verbs/c/build");
        output_of(Command::new(build).arg(&folder));
        folder.join("driver")
    });
    BUILT.clone()
}

pub trait Run {
    /// What a case of `c/cases.c` prints, followed by the cards' journal of it.
    fn run(&self, case: &str, settings: &[(&str, &str)]) -> String;

    /// Loses a link of `mlx5_0` and then its port, between a receive and its flush.
    fn flush_for_a_lost_port(&self, settings: &[(&str, &str)]) -> String;
}

impl Run for Host {
    fn run(&self, case: &str, settings: &[(&str, &str)]) -> String {
        fs::write(self.journal(), "").unwrap();
        let mut command = self.command(driver());
        command.arg(weft_testing::library()).arg(case).envs(settings.iter().copied());
        output_of(&mut command) + &fs::read_to_string(self.journal()).unwrap()
    }

    fn flush_for_a_lost_port(&self, settings: &[(&str, &str)]) -> String {
        let state = self.path("mlx5_0/ports/1/state");
        // The exit waits this long to tell the sender of its last message.
        let own = [("UNPLUG", state.to_str().unwrap()), ("WEFT_TIMEOUT", "3s")];
        self.run("flush_after_failover", &[settings, &own].concat())
    }
}
