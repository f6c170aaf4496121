use std::ops::{Index, IndexMut};

/// Values under small numbers that are used again. It allocates only to reach a new size.
pub struct Slab<T> {
    entries: Vec<Option<T>>,
    vacant: Vec<usize>,
}

impl<T> Slab<T> {
    /// An empty slab that takes `capacity` values without allocating.
    pub fn with_capacity(capacity: usize) -> Self {
        Self { entries: Vec::with_capacity(capacity), vacant: Vec::with_capacity(capacity) }
    }

    /// Stores `value`, and returns its number.
    #[inline]
    pub fn insert(&mut self, value: T) -> usize {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.entries.push(None);
            self.vacant.reserve(self.entries.capacity());
            self.entries.len() - 1
        });
        self.entries[index] = Some(value);
        index
    }

    /// Takes out the value under `index`, if there is one.
    #[inline]
    pub fn remove(&mut self, index: usize) -> Option<T> {
        self.entries.get_mut(index)?.take().inspect(|_| self.vacant.push(index))
    }

    /// The value under `index`, if there is one.
    #[inline]
    pub fn get_mut(&mut self, index: usize) -> Option<&mut T> {
        self.entries.get_mut(index)?.as_mut()
    }

    /// How many values it holds.
    pub(crate) fn len(&self) -> usize {
        self.entries.len() - self.vacant.len()
    }

    /// Each value, with its number.
    pub fn iter(&self) -> impl Iterator<Item = (usize, &T)> {
        self.entries.iter().enumerate().filter_map(|(at, entry)| Some((at, entry.as_ref()?)))
    }

    /// Each value, with its number.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (usize, &mut T)> {
        self.entries.iter_mut().enumerate().filter_map(|(at, entry)| Some((at, entry.as_mut()?)))
    }
}

impl<T> Index<usize> for Slab<T> {
    type Output = T;

    #[inline]
    fn index(&self, index: usize) -> &T {
        self.entries[index].as_ref().expect("the entry is in use")
    }
}

impl<T> IndexMut<usize> for Slab<T> {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut T {
        self.get_mut(index).expect("the entry is in use")
    }
}
