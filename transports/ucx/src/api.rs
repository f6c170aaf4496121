//! The library's functions.

use crate::sys::{self, *};
use std::ffi::{CStr, c_char, c_uint, c_void};
use std::path::Path;
use weft_core::{Error, Report, Result, Verdict, error};
use weft_loader::{Library, Wanted};

const WANTED: Wanted = Wanted::new("libucp.so.0", "UCX (Debian's libucx0)")
    .prefix_setting("WEFT_UCX_PREFIX")
    .companions(&["libucm.so.0", "libucs.so.0", "libuct.so.0"]);

/// A major and a minor number.
pub type Version = (c_uint, c_uint);

/// The release from which the bindings come.
pub const OLDEST: Version = (1, 13);

type Status = ucs_status_t;
type Text = *const c_char;
type Param = *const ucp_request_param_t;

macro_rules! functions {
    ($(#[$doc:meta])* $table:ident { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)+
        }

        // Never used, so nothing is linked: it has the compiler check the types.
        const _: $table = $table { $($name: sys::$name,)+ };

        impl $table {
            fn find(library: &Library) -> Result<Self> {
                Ok(Self { $($name: {
                    let name = concat!(stringify!($name), "\0").as_bytes();
                    let name = CStr::from_bytes_until_nul(name).unwrap_or_default();
                    // SAFETY: the constant above shows that the type is right.
                    unsafe { library.required(name) }?
                },)+ })
            }
        }
    };
}

functions! {
    /// What every use needs.
    Ucp {
        ucs_status_string(Status) -> Text;
        ucp_config_read(Text, Text, *mut *mut ucp_config_t) -> Status;
        ucp_config_modify(*mut ucp_config_t, Text, Text) -> Status;
        ucp_config_release(*mut ucp_config_t);
        ucp_init_version(c_uint, c_uint, *const ucp_params_t, *const ucp_config_t, *mut ucp_context_h) -> Status;
        ucp_cleanup(ucp_context_h);
        ucp_context_query(ucp_context_h, *mut ucp_context_attr_t) -> Status;
        ucp_context_print_info(ucp_context_h, *mut FILE);
        ucp_mem_map(ucp_context_h, *const ucp_mem_map_params_t, *mut ucp_mem_h) -> Status;
        ucp_mem_unmap(ucp_context_h, ucp_mem_h) -> Status;
        ucp_rkey_pack(ucp_context_h, ucp_mem_h, *mut *mut c_void, *mut usize) -> Status;
        ucp_rkey_buffer_release(*mut c_void);
        ucp_ep_rkey_unpack(ucp_ep_h, *const c_void, *mut ucp_rkey_h) -> Status;
        ucp_rkey_destroy(ucp_rkey_h);
        ucp_worker_create(ucp_context_h, *const ucp_worker_params_t, *mut ucp_worker_h) -> Status;
        ucp_worker_destroy(ucp_worker_h);
        ucp_worker_query(ucp_worker_h, *mut ucp_worker_attr_t) -> Status;
        ucp_worker_release_address(ucp_worker_h, *mut ucp_address_t);
        ucp_worker_set_am_recv_handler(ucp_worker_h, *const ucp_am_handler_param_t) -> Status;
        ucp_worker_progress(ucp_worker_h) -> c_uint;
        ucp_ep_create(ucp_worker_h, *const ucp_ep_params_t, *mut ucp_ep_h) -> Status;
        ucp_ep_close_nbx(ucp_ep_h, Param) -> *mut c_void;
        ucp_am_send_nbx(ucp_ep_h, c_uint, *const c_void, usize, *const c_void, usize, Param) -> *mut c_void;
        ucp_tag_send_nbx(ucp_ep_h, *const c_void, usize, u64, Param) -> *mut c_void;
        ucp_tag_recv_nbx(ucp_worker_h, *mut c_void, usize, u64, u64, Param) -> *mut c_void;
        ucp_get_nbx(ucp_ep_h, *mut c_void, usize, u64, ucp_rkey_h, Param) -> *mut c_void;
        ucp_request_cancel(ucp_worker_h, *mut c_void);
        ucp_request_free(*mut c_void);
    }
}

functions! {
    /// The lower layer, whose interface is not promised to last. It only answers one question.
    Uct {
        uct_query_components(*mut *mut uct_component_h, *mut c_uint) -> Status;
        uct_release_component_list(*mut uct_component_h);
        uct_component_query(uct_component_h, *mut uct_component_attr_t) -> Status;
        uct_md_config_read(uct_component_h, Text, Text, *mut *mut uct_md_config_t) -> Status;
        uct_config_release(*mut c_void);
        uct_md_open(uct_component_h, Text, *const uct_md_config_t, *mut uct_md_h) -> Status;
        uct_md_query(uct_md_h, *mut uct_md_attr_t) -> Status;
        uct_md_close(uct_md_h);
    }
}

pub fn load(prefix: Option<&Path>, report: &mut Report) -> Result<(Version, Ucp, Option<Uct>)> {
    type GetVersion = unsafe extern "C" fn(*mut c_uint, *mut c_uint, *mut c_uint);
    const _: GetVersion = sys::ucp_get_version;
    let (mut major, mut minor, mut patch) = (0, 0, 0);
    // SAFETY: the user chose this library, and the call stores three numbers.
    let library = unsafe {
        let library = Library::open(&WANTED, prefix)?;
        library.required::<GetVersion>(c"ucp_get_version")?(&mut major, &mut minor, &mut patch);
        library
    };
    let (version, path) = (format!("{major}.{minor}.{patch}"), library.path().display());
    if (major, minor) < OLDEST {
        let (major, minor) = OLDEST;
        return Err(error!(
            System,
            "{path} is UCX {version}, and {major}.{minor} or later is needed; upgrade it, or set \
             WEFT_UCX_PREFIX to a newer one"
        ));
    }
    report.add(Verdict::Note, "ucx", format!("version {version}, from {path}"));
    Ok(((major, minor), Ucp::find(&library)?, Uct::find(&library).ok()))
}

impl Ucp {
    #[cold]
    pub fn error(&self, call: &str, status: Status) -> Error {
        // SAFETY: it gives a terminated string for any status.
        let text = unsafe { CStr::from_ptr((self.ucs_status_string)(status)) }.to_string_lossy();
        match status {
            UCS_ERR_UNREACHABLE => error!(
                Remote,
                "{call}: {text}; both hosts need a network transport in common within UCX_TLS"
            ),
            UCS_ERR_CONNECTION_RESET | UCS_ERR_ENDPOINT_TIMEOUT | UCS_ERR_NOT_CONNECTED => {
                error!(Remote, "{call}: {text}")
            }
            _ => error!(System, "{call}: {text}"),
        }
    }

    pub fn check(&self, call: &str, status: Status) -> Result<()> {
        if status == UCS_OK { Ok(()) } else { Err(self.error(call, status)) }
    }
}

/// Reads what an `_nbx` call returned: a request, or else the status with which it has ended.
#[inline]
pub fn request(pointer: *mut c_void) -> Result<*mut c_void, Status> {
    match pointer.addr() as isize {
        status if (UCS_ERR_LAST.into()..=0).contains(&status) => Err(status as Status),
        _ => Ok(pointer),
    }
}
