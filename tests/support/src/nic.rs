//! Described hosts whose cards are the software RDMA NIC of `tests/nic`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{env, fs};

/// A folder of this test program's own, in which the libraries are built. Its next run clears it.
static SCRATCH: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = env::current_exe().expect("the test's own path");
    let target = program.ancestors().nth(3).expect("tests lie in the target's `PROFILE/deps`");
    let folder = target.join("tmp/nic").join(program.file_name().expect("it is a file"));
    let _ = fs::remove_dir_all(&folder);
    let built = Command::new(crate::root().join("tests/nic/build")).arg(&folder).output();
    let built = built.expect("running tests/nic/build");
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    folder
});

/// The folder with one of the built libraries: `verbs`, `mlx5` or `cuda`.
pub fn library_folder(name: &str) -> PathBuf {
    SCRATCH.join(name)
}

/// A host's cards, described as its `/sys/class/infiniband` would.
pub struct Host {
    /// It holds `sys`, and whatever else a test puts there.
    pub folder: PathBuf,
    /// Hosts that share this folder reach each other.
    pub fabric: PathBuf,
    libraries: Vec<PathBuf>,
}

impl Host {
    /// A host with no card.
    pub fn bare() -> Self {
        static HOSTS: AtomicUsize = AtomicUsize::new(0);
        let folder = SCRATCH.join(HOSTS.fetch_add(1, Relaxed).to_string());
        fs::create_dir_all(folder.join("sys")).unwrap();
        Self { fabric: folder.clone(), folder, libraries: vec![library_folder("verbs")] }
    }

    /// A host with one InfiniBand port.
    pub fn with_one_card() -> Self {
        Self::bare().infiniband("mlx5_0", 1)
    }

    /// Adds the library in the folder `name`.
    pub fn library(mut self, name: &str) -> Self {
        self.libraries.push(library_folder(name));
        self
    }

    /// Adds the stand-in CUDA driver.
    pub fn gpu(self) -> Self {
        self.library("cuda")
    }

    /// The place of a file under the host's `/sys/class/infiniband`.
    pub fn path(&self, path: &str) -> PathBuf {
        self.folder.join("sys").join(path)
    }

    /// Writes such a file. A card that is running never sees it half written.
    pub fn write(&self, path: &str, text: &str) {
        let (path, draft) = (self.path(path), self.folder.join("draft"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&draft, format!("{text}\n")).unwrap();
        fs::rename(draft, path).unwrap();
    }

    /// Adds such a file.
    pub fn file(self, path: &str, text: &str) -> Self {
        self.write(path, text);
        self
    }

    fn port(self, port: &str, layer: &str) -> Self {
        self.file(&format!("{port}/state"), "4: ACTIVE")
            .file(&format!("{port}/link_layer"), layer)
            .file(&format!("{port}/rate"), "400 Gb/sec (4X NDR)")
    }

    /// Adds an InfiniBand port.
    pub fn infiniband(self, card: &str, port: u8) -> Self {
        let folder = format!("{card}/ports/{port}");
        self.port(&folder, "InfiniBand").file(&format!("{folder}/gids/0"), &format!("fe80::{port}"))
    }

    /// Adds a RoCE card whose table has each address twice from slot `first`, after empty slots.
    pub fn roce(self, card: &str, first: usize, addresses: &[&str]) -> Self {
        let port = format!("{card}/ports/1");
        let filled = addresses.iter().flat_map(|&gid| [(gid, "IB/RoCE v1"), (gid, "RoCE v2")]);
        let slots = std::iter::repeat_n(("::", ""), first).chain(filled).enumerate();
        slots.fold(self.port(&port, "Ethernet"), |host, (index, (gid, kind))| {
            host.file(&format!("{port}/gids/{index}"), gid)
                .file(&format!("{port}/gid_attrs/types/{index}"), kind)
        })
    }

    /// Gives `command` this host's cards.
    pub fn configure<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let libraries = self.libraries.iter().cloned().chain(env::split_paths(&inherited));
        command
            .env("LD_LIBRARY_PATH", env::join_paths(libraries).unwrap())
            .env("STAND_IN_SYSFS", self.folder.join("sys"))
            .env("STAND_IN_FABRIC", &self.fabric)
    }

    /// The file in which the cards of a [`command`](Self::command) note what is asked of them.
    pub fn journal(&self) -> PathBuf {
        self.folder.join("journal")
    }

    /// Runs `program` on this host, with loopback for its only interface.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        self.configure(&mut command)
            .env("STAND_IN_JOURNAL", self.journal())
            .env("NCCL_SOCKET_IFNAME", "=lo");
        command
    }
}
