//! A described host, on which the shipped library runs over the stand-in libibverbs of `c/`.

use crate::output_of;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{env, fs};

/// A directory of this run's own. The next run clears it.
fn scratch() -> &'static Path {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    BUILT.get_or_init(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("verbs");
        let _ = fs::remove_dir_all(&folder);
        let build = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/verbs/c/build");
        output_of(Command::new(build).arg(&folder));
        folder
    })
}

/// The program that calls a plugin as NCCL does.
pub fn driver() -> PathBuf {
    scratch().join("driver")
}

pub struct Host {
    pub folder: PathBuf,
    libraries: Vec<PathBuf>,
}

impl Host {
    /// A host with no card.
    pub fn bare() -> Self {
        static HOSTS: AtomicUsize = AtomicUsize::new(0);
        let folder = scratch().join(HOSTS.fetch_add(1, Relaxed).to_string());
        fs::create_dir_all(folder.join("sys")).unwrap();
        Self { folder, libraries: vec![scratch().join("verbs")] }
    }

    pub fn with_one_card() -> Self {
        Self::bare().infiniband("mlx5_0", 1)
    }

    /// Adds the stand-in CUDA driver.
    pub fn gpu(mut self) -> Self {
        self.libraries.push(scratch().join("cuda"));
        self
    }

    /// Writes a file under the host's `/sys/class/infiniband`.
    pub fn file(self, path: &str, text: &str) -> Self {
        let path = self.folder.join("sys").join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
        self
    }

    fn port(self, port: &str, layer: &str) -> Self {
        self.file(&format!("{port}/state"), "4: ACTIVE")
            .file(&format!("{port}/link_layer"), layer)
            .file(&format!("{port}/rate"), "400 Gb/sec (4X NDR)")
    }

    pub fn infiniband(self, card: &str, port: u8) -> Self {
        let folder = format!("{card}/ports/{port}");
        self.port(&folder, "InfiniBand").file(&format!("{folder}/gids/0"), &format!("fe80::{port}"))
    }

    /// A RoCE card whose table has each address twice from slot `first`, after empty slots.
    pub fn roce(self, card: &str, first: usize, addresses: &[&str]) -> Self {
        let port = format!("{card}/ports/1");
        let filled = addresses.iter().flat_map(|&gid| [(gid, "IB/RoCE v1"), (gid, "RoCE v2")]);
        let slots = std::iter::repeat_n(("::", ""), first).chain(filled).enumerate();
        slots.fold(self.port(&port, "Ethernet"), |host, (index, (gid, kind))| {
            host.file(&format!("{port}/gids/{index}"), gid)
                .file(&format!("{port}/gid_attrs/types/{index}"), kind)
        })
    }

    /// Runs `program` on this host.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let libraries = self.libraries.iter().cloned().chain(env::split_paths(&inherited));
        let mut command = Command::new(program.as_ref());
        command
            .env("LD_LIBRARY_PATH", env::join_paths(libraries).unwrap())
            .env("STAND_IN_SYSFS", self.folder.join("sys"))
            .env("STAND_IN_JOURNAL", self.folder.join("journal"))
            .env("NCCL_SOCKET_IFNAME", "=lo");
        command
    }

    /// What a case of `c/cases.c` prints, followed by the stand-in's journal of it.
    pub fn run(&self, case: &str, settings: &[(&str, &str)]) -> String {
        let journal = self.folder.join("journal");
        fs::write(&journal, "").unwrap();
        let mut command = self.command(driver());
        command.arg(weft_testing::library()).arg(case).envs(settings.iter().copied());
        output_of(&mut command) + &fs::read_to_string(journal).unwrap()
    }
}
