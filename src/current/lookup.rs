//! Finds the current context: the innermost scope's, else the tokio task's, else the thread's.

use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::BuildHasher;
use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Weak};

use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;
use tokio::task::Id;

use super::stack::Stack;
use crate::util::suspension::Innermost;

/// The choices of one scope, task or thread. A context is shared through an `Arc`, since a guard
/// can be dropped by a task other than the one that made it.
#[derive(Default)]
pub(super) struct Context {
    pub(super) stack: Mutex<Stack>,
    /// The owning task, if that task has no scope. Such a context applies only while it has guards.
    pub(super) task: Option<Id>,
    /// For a scope, the choice that was innermost where the scope was created.
    pub(super) scope_made_under: Option<Innermost>,
}

impl Context {
    pub(super) fn for_scope(stack: Stack) -> Arc<Self> {
        let outer = with(false, Self::innermost).flatten();
        let scope_made_under = Some(outer.unwrap_or(Innermost { context: 0, guard: 0 }));
        Arc::new(Self { stack: Mutex::new(stack), task: None, scope_made_under })
    }

    pub(super) fn innermost(self: &Arc<Self>) -> Option<Innermost> {
        Some(Innermost { context: Arc::as_ptr(self).addr(), guard: self.stack.lock().innermost()? })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if let Some(task) = self.task {
            let shard = Shard::of(task);
            let mut contexts = shard.contexts.lock();
            // The task may have created a new context since this one's count reached zero.
            if contexts.get(&task).is_some_and(|context| context.strong_count() == 0) {
                contexts.remove(&task);
                shard.len.store(contexts.len(), Relaxed);
            }
        } else if self.scope_made_under.is_none() {
            // On an exiting thread, no destructor is left to free the weak handle in
            // `Local::exiting`, so free it here. If `LOCAL` is already borrowed, `with` frees the
            // handle.
            LOCAL.with(|local| local.try_borrow_mut().map(|mut it| it.forget_dead_context()).ok());
        }
    }
}

/// One shard of the map from tasks without a scope to their contexts.
#[derive(Default)]
#[repr(align(128))]
struct Shard {
    contexts: Mutex<HashMap<Id, Weak<Context>, FxBuildHasher>>,
    /// The length of `contexts`, so that a lookup in an empty shard takes no lock.
    len: AtomicUsize,
}

impl Shard {
    #[inline(never)]
    fn of(task: Id) -> &'static Self {
        static SHARDS: LazyLock<[Shard; 64]> =
            LazyLock::new(|| std::array::from_fn(|_| Shard::default()));
        &SHARDS[(FxBuildHasher.hash_one(task) >> 20) as usize % SHARDS.len()]
    }

    #[inline(never)]
    fn find(&self, task: Id, create: bool) -> Option<Arc<Context>> {
        if !create && self.len.load(Relaxed) == 0 {
            return None;
        }
        let mut contexts = self.contexts.lock();
        let found = contexts.get(&task).and_then(Weak::upgrade);
        if found.is_some() || !create {
            return found;
        }
        let context =
            Arc::new(Context { stack: Mutex::default(), task: Some(task), scope_made_under: None });
        contexts.insert(task, Arc::downgrade(&context));
        self.len.store(contexts.len(), Relaxed);
        Some(context)
    }
}

/// A scope that is being polled, and the task that polls it. Other tasks may run inside that
/// poll, on a `LocalSet`, and must not see the scope.
type Installed = Option<(Option<Id>, Arc<Context>)>;

struct Local {
    scope: Installed,
    /// A cache of the task context that was last looked up on this thread.
    task: Option<Arc<Context>>,
    thread: Option<Arc<Context>>,
    /// Replaces `thread` after `Exit` has been dropped. The handle is weak, so that dropping the
    /// last guard frees the context.
    exiting: Weak<Context>,
}

impl Local {
    fn forget_dead_context(&mut self) {
        if self.exiting.strong_count() == 0 {
            self.exiting = Weak::new();
        }
    }
}

/// Empties `LOCAL` when its thread ends.
struct Exit;

impl Drop for Exit {
    fn drop(&mut self) {
        drop(LOCAL.with_borrow_mut(|local| (local.task.take(), local.thread.take())));
    }
}

thread_local! {
    /// This variable has no destructor, so that scopes and guards work in the destructors of other
    /// thread-locals.
    static LOCAL: RefCell<ManuallyDrop<Local>> = const {
        let local = Local { scope: None, task: None, thread: None, exiting: Weak::new() };
        RefCell::new(ManuallyDrop::new(local))
    };
    static EXIT: Exit = const { Exit };
}

/// Calls `f` with the current context. Without `create`, returns `None` if no context exists yet
/// for this task or exiting thread.
#[inline]
pub(super) fn with<R>(create: bool, f: impl FnOnce(&Arc<Context>) -> R) -> Option<R> {
    let task = tokio::task::try_id();
    let is_exiting = || EXIT.try_with(|_| ()).is_err();
    LOCAL.with_borrow_mut(|local| {
        let local = &mut **local;
        let context = match (&local.scope, task) {
            (Some((owner, context)), _) if *owner == task => context,
            (_, None) if is_exiting() => {
                let context = local.exiting.upgrade().or_else(|| create.then(Arc::default))?;
                local.exiting = Arc::downgrade(&context);
                let result = f(&context);
                drop(context);
                local.forget_dead_context();
                return Some(result);
            }
            (_, None) => local.thread.get_or_insert_default(),
            (_, Some(id)) => {
                if local.task.as_ref().is_none_or(|context| context.task != task) {
                    let context = Shard::of(id).find(id, create)?;
                    if is_exiting() {
                        return Some(f(&context));
                    }
                    local.task = Some(context);
                }
                local.task.as_ref()?
            }
        };
        Some(f(context))
    })
}

/// Runs `f` with `context` as the innermost scope.
pub(super) fn install<R>(context: &Arc<Context>, f: impl FnOnce() -> R) -> R {
    struct Restore(Installed);

    impl Drop for Restore {
        fn drop(&mut self) {
            swap(self.0.take());
        }
    }

    fn swap(scope: Installed) -> Installed {
        LOCAL.with_borrow_mut(|local| std::mem::replace(&mut local.scope, scope))
    }

    let _restore = Restore(swap(Some((tokio::task::try_id(), Arc::clone(context)))));
    f()
}
