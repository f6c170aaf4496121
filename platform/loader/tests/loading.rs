//! Loads small libraries that are built here.

use std::ffi::c_int;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::{fs, mem, ptr};
use weft_core::{ErrorKind, lock};
use weft_loader::{Library, Symbol, Wanted};

/// Keeps one test's loads from undoing the handler that another installs.
static SIGNALS: Mutex<()> = Mutex::new(());

type Answer = extern "C" fn() -> c_int;

/// Builds `source` as `soname` under a prefix that is named after the test.
fn install(test: &str, soname: &str, source: &str, options: &[&str]) -> PathBuf {
    let prefix = Path::new(env!("CARGO_TARGET_TMPDIR")).join("loader").join(test);
    fs::create_dir_all(prefix.join("lib")).unwrap();
    let mut compiler = Command::new("cc")
        .current_dir(prefix.join("lib"))
        .args(["-Wall", "-Werror", "-shared", "-fPIC", "-o", soname, "-xc", "-", "-xnone"])
        .arg(format!("-Wl,-soname,{soname}"))
        .args(options)
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success());
    prefix
}

fn open(wanted: Wanted, prefix: Option<&Path>) -> weft_core::Result<Library> {
    let _alone = lock(&SIGNALS);
    // SAFETY: the libraries are this file's own.
    unsafe { Library::open(&wanted.prefix_setting("ACME_PREFIX"), prefix) }
}

#[test]
fn a_missing_library_names_the_package_and_the_setting() {
    let error = open(Wanted::new("libabsent.so.1", "Acme"), None).unwrap_err();
    let advice = "install Acme, or set ACME_PREFIX to where it is installed";
    assert_eq!(error.to_string(), format!("libabsent.so.1 is not found; {advice}"));
    assert_eq!(error.kind(), ErrorKind::System);
}

#[test]
fn a_wrong_prefix_does_not_fall_back_to_the_search() {
    let error = open(Wanted::new("libc.so.6", "Acme"), Some(Path::new("/absent"))).unwrap_err();
    assert!(error.to_string().starts_with("ACME_PREFIX=/absent holds no libc.so.6"), "{error}");
    assert_eq!(error.kind(), ErrorKind::Usage);
}

#[test]
fn symbols_are_found_by_name_and_by_version() {
    let source = "int answer(void) { return 42; }";
    let prefix = install("symbols", "libsym.so.1", source, &["-Wl,--default-symver"]);
    let library = open(Wanted::new("libsym.so.1", "Acme"), Some(&prefix)).unwrap();
    assert_eq!(library.path(), prefix.join("lib/libsym.so.1"));
    // SAFETY: `answer` has this type.
    let find = |symbol: Symbol| unsafe { library.required::<Answer>(symbol) };
    assert_eq!(find(c"answer".into()).unwrap()(), 42);
    assert_eq!(find(Symbol::versioned(c"answer", c"libsym.so.1")).unwrap()(), 42);
    let error = find(Symbol::versioned(c"answer", c"ACME_2")).unwrap_err().to_string();
    assert!(error.ends_with("is too old: it lacks answer@ACME_2; upgrade Acme"), "{error}");
}

#[test]
fn dependencies_come_from_the_prefix_or_are_named() {
    install("pair", "liblow.so.1", "int low(void) { return 1; }", &[]);
    let source = "int low(void); int high(void) { return low(); }";
    let prefix = install("pair", "libhigh.so.1", source, &["liblow.so.1"]);
    let wanted = Wanted::new("libhigh.so.1", "Acme");
    let error = open(wanted, Some(&prefix)).unwrap_err().to_string();
    assert!(error.contains("needs the library liblow.so.1"), "{error}");
    open(wanted.companions(&["liblow.so.1"]), Some(&prefix)).unwrap();
}

#[test]
fn handlers_that_a_constructor_installs_are_undone() {
    extern "C" fn checkpoint(_: c_int) {}
    let source = "#include <signal.h>
        static int installed;
        static void grab(int number) { (void)number; }
        __attribute__((constructor)) static void start(void) {
            installed = signal(SIGUSR1, grab) != SIG_ERR && signal(SIGUSR2, grab) != SIG_ERR;
        }
        int answer(void) { return installed; }";
    let prefix = install("signals", "libgrab.so.1", source, &[]);
    let ours = checkpoint as *const () as libc::sighandler_t;
    // SAFETY: the handler does nothing, `answer` has this type, and `sigaction` only reads.
    unsafe {
        let handler_of = |signal| {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            action.sa_sigaction
        };
        let alone = lock(&SIGNALS);
        libc::signal(libc::SIGUSR1, ours);
        drop(alone);
        let library = open(Wanted::new("libgrab.so.1", "Acme"), Some(&prefix)).unwrap();
        assert_eq!(library.required::<Answer>(c"answer").unwrap()(), 1);
        assert_eq!([libc::SIGUSR1, libc::SIGUSR2].map(handler_of), [ours, libc::SIG_DFL]);
    }
}
