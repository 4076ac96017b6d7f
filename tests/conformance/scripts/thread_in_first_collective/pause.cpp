// This holds one thread where a busy machine may: a std::map has a new key, but no value for it yet.
#include <dlfcn.h>
#include <unistd.h>

#define NAME "_ZSt29_Rb_tree_insert_and_rebalancebPSt18_Rb_tree_node_baseS0_RS_"

extern "C" { int slow_thread, pauses; }

void insert(bool, void *, void *, void *) asm(NAME);
void insert(bool left, void *node, void *parent, void *header) {
    static auto real = (decltype(&insert))dlsym(dlopen("libstdc++.so.6", RTLD_NOW), NAME);
    real(left, node, parent, header);
    if (slow_thread && gettid() == slow_thread) {
        pauses++;
        usleep(500000);
    }
}
