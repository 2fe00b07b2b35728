import dev.clmlc.*;
import dev.clmlc.ClmlcException.Kind;
import dev.clmlc.Generation.Ending;

import java.io.File;
import java.util.*;
import java.util.concurrent.*;

/** Generations MODEL: prints greedy and sampled tokens, and checks each way that an answer ends. */
public final class Generations {
    static final int[] SHORT = {1, 5, 9}, LONG = new int[100];
    static Generator generator;

    static Sampling greedy(int tokens) {
        return new Sampling().setTemperature(0).setMaxTokens(tokens);
    }

    static List<Integer> all(Generation<Integer> generation, Ending ending) {
        List<Integer> tokens = new ArrayList<>();
        generation.forEach(tokens::add);
        Checks.equal(generation.getEnding(), ending);
        return tokens;
    }

    static List<Integer> answer(int[] prompt, Sampling sampling) {
        return all(generator.generate(prompt, sampling), Ending.MAX_TOKENS);
    }

    public static void main(String[] words) throws Exception {
        Arrays.setAll(LONG, i -> 7 + 3 * i);
        try (Workspace workspace = new Workspace(Checks.CACHE);
                Model model = Model.open(new File(words[0]))) {
            generator = new Generator(workspace, model);
        }
        List<Integer> first = answer(SHORT, greedy(12)), second = answer(LONG, greedy(12));
        Sampling drawn = greedy(12).setTemperature(3).setTopK(40).setTopP(0.9f).setSeed(-2);
        System.out.println(List.of(first, second, answer(SHORT, drawn)));
        assert !answer(SHORT, drawn.setSeed(null)).equals(answer(SHORT, drawn));
        Checks.equal(answer(SHORT, greedy(0)), List.of());
        refusals();
        fullContext();

        ExecutorService threads = Executors.newCachedThreadPool();
        try {
            Future<List<Integer>> other = threads.submit(() -> answer(LONG, greedy(12)));
            Checks.equal(List.of(answer(SHORT, greedy(12)), other.get()), List.of(first, second));
            interleaved(first, second);
            for (int round = 0; round < 20; round++) {
                Generation<Integer> doomed = generator.generate(LONG, greedy(50));
                Future<?> reader = threads.submit(() -> doomed.forEach(token -> {}));
                Thread.sleep(round % 4);
                doomed.cancel();
                // A cancel is for its own answer alone.
                Checks.equal(answer(SHORT, greedy(12)), first);
                reader.get();
            }
        } finally {
            threads.shutdownNow();
        }
        Generation<Integer> old = generator.generate(SHORT, greedy(12));
        Generation<Integer> last = generator.generate(SHORT, greedy(12));
        last.iterator().next();
        generator.close();
        generator.close();
        Checks.equal(all(last, Ending.CANCELLED), List.of());
        Checks.fails(IllegalStateException.class, "closed", () -> old.iterator().next());
        Checks.fails(IllegalStateException.class, "closed", () -> answer(SHORT, greedy(1)));
        old.cancel();
    }

    static void refusals() {
        int[] beyond = new int[generator.getContext() + 1];
        Checks.fails(Kind.CONTEXT, "context is full", () -> generator.generate(beyond, greedy(1)));
        Checks.fails(Kind.ARGUMENT, "one token", () -> generator.generate(new int[0], greedy(1)));
        Checks.fails(Kind.ARGUMENT, "is -1", () -> generator.generate(new int[] {-1}, greedy(1)));
        Sampling odd = greedy(1).setTemperature(Float.NaN);
        Checks.fails(Kind.ARGUMENT, "temperature", () -> generator.generate(SHORT, odd));
        Checks.fails(Kind.ARGUMENT, "topP", () -> odd.setTopP(0));
        Checks.fails(Kind.ARGUMENT, "topK", () -> odd.setTopK(-1));
        Checks.fails(Kind.ARGUMENT, "maxTokens", () -> odd.setMaxTokens(-1));
    }

    static void fullContext() {
        Generation<Integer> cut =
                generator.generate(new int[generator.getContext() - 2], greedy(9));
        List<Integer> tokens = new ArrayList<>();
        Checks.fails(Kind.CONTEXT, "context is full", () -> cut.forEach(tokens::add));
        Checks.equal(tokens.size(), 3);
        Checks.equal(all(cut, Ending.CONTEXT), List.of());
    }

    static void interleaved(List<Integer> first, List<Integer> second) {
        Generation<Integer> a = generator.generate(SHORT, greedy(12));
        Generation<Integer> b = generator.generate(LONG, greedy(12));
        for (int i = 0; i < 3; i++) {
            Checks.equal(a.iterator().next(), first.get(i));
            Checks.equal(b.iterator().next(), second.get(i));
        }
        b.cancel();
        Checks.equal(all(b, Ending.CANCELLED), List.of());
        Checks.equal(all(a, Ending.MAX_TOKENS), first.subList(3, 12));
    }
}
